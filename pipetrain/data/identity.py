"""What tells one set of samples from another, whatever the files are called."""

from pipetrain.config.schema import Config
from pipetrain.data import loader
from pipetrain.data.dataset import Data


def identify(data: Data, config: Config) -> dict[str, str]:
    """Each aspect of the data, named in words for a message, with a digest or a short value."""
    return {
        "the number of training samples": str(len(data.train)),
        "the training samples": loader.fingerprint(loader.example(data, config)),
        "the classes": ", ".join(data.facts.class_names or ()),
    }
