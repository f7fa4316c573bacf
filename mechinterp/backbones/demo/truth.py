"""What a bundled model really said, against which a judge or a repair can be audited."""

from mechinterp.backbones.demo.adapter import DemoBackbone
from mechinterp.backbones.protocol import Model
from mechinterp.errors import UserError
from mechinterp.take import Take


def true_words(model: Model, take: Take) -> list[str]:
    """The words in a take of a bundled model, read from its tokens: lower case, without punctuation.

    A damaged or unfinished word counts if more than half of its codes are there, in order.
    """
    if not isinstance(model, DemoBackbone):
        raise UserError(
            'true_words needs a bundled model, such as mi.load("demo"), not '
            f"{getattr(model, 'name', model)!r}. The words of any other must be heard: see mi.score."
        )
    if not isinstance(take, Take):
        raise UserError(
            f"true_words reads one Take, such as mi.generate(model, text)[0], not a {type(take).__name__}."
        )
    frames = take.frames
    if frames.size != len(frames) or ((frames < 0) | (frames >= model.lexicon.vocab_size)).any():
        raise UserError(f"Take {take.id!r} is not one of {model.name}: it holds tokens that the model lacks.")
    return model.lexicon.reader.words(frames.ravel().tolist())
