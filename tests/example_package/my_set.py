import mechinterp as mi


def items():
    """Runs of a word that open the sentence, each with its control."""
    fillers = ["quite", "truly", "fairly", "rather", "somewhat", "notably"]
    for number, word in enumerate(["very", "far", "blue"]):
        carrier = mi.Carrier(f"o{number}", prefix="", target=word, suffix="the dog ran.", pool=())
        for k in (2, 6):
            yield carrier.item(carrier.item_id("wr", k), [word] * k)
            yield carrier.item(carrier.item_id("ct", k), fillers[:k])


OPENINGS = mi.StimulusSet(items, language="en")
