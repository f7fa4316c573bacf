"""Does a text-to-speech model lose count on repeated text, and what happens inside when it does?

Names load on first use, so importing the package costs nothing and changes nothing.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
