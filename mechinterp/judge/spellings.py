"""Other ways in which an English recogniser writes the same sound."""

_OTHER_SPELLINGS = {
    "hmm": ("hm", "hum", "hem"),
    "okay": ("ok", "o k", "o kay", "oh kay", "oke"),
    "lorry": ("lorrie", "laurie", "laury", "lory"),
}


def spellings(word: str) -> tuple[str, ...]:
    return (word, *_OTHER_SPELLINGS.get(word, ()))
