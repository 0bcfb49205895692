"""The words by which plugins and users name the built-in frameworks, and the values of options."""

#: What `--from` and `--to` take besides a flavour's name. A port starts from the first unless it is told otherwise.
FAMILIES = ("tf", "torch")
SYNONYMS = {"tensorflow": "tf", "pytorch": "torch"}
#: `Flavour.framework` and `Flavour.graph` together name one of TensorFlow's two.
REGISTERED_AS = {("tf", False): "keras", ("tf", True): "graph"}
EAGER = "eager"


def spelled(value: object) -> str:
    """Format a value as the user would type it in an option."""
    if isinstance(value, list | tuple):
        return ",".join(f"{number:g}" for number in value)
    return str(value).lower() if isinstance(value, bool) else str(value)
