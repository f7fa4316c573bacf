"""The ordered word list behind controls that never repeat a word."""

_WORDS = """
quite really truly fairly rather somewhat extremely notably almost gently always slowly indeed
calmly often sharply perhaps warmly never hardly soon neatly simply proudly also firmly quickly
sadly together loudly softly kindly instead briefly gladly deeply already bravely closely darkly
sometimes brightly chiefly coldly early faintly apart equally fondly broadly exactly frankly abroad
freely gravely happily fully harshly ahead heavily highly honestly hugely humbly otherwise justly
keenly largely lately mainly mildly mostly nearly nicely oddly openly plainly politely poorly
promptly purely quietly rapidly richly roughly rudely safely scarcely secretly shortly silently
slightly smoothly solemnly steadily sternly stiffly strangely suddenly surely sweetly swiftly
tenderly thickly tightly totally usually utterly vaguely vastly widely wisely clearly certainly
carefully directly entirely evenly gradually hastily instantly naturally perfectly possibly
probably recently severely angrily bitterly busily
"""
POOL = tuple(_WORDS.split())


def never_cycled(target: str, k: int) -> list[str]:
    """The first k pool words other than the target."""
    words = [word for word in POOL if word != target]
    if k > len(words):
        raise ValueError(f"A never-cycled control holds at most {len(words)} words, not {k}.")
    return words[:k]
