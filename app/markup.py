"""HTML and SVG elements. All text is escaped, unless it is already `Markup`."""

from markupsafe import Markup, escape


def tag(name: str, *children: object, kind: str = "", **attributes: object) -> Markup:
    """An element. `kind` is its classes in style.css."""
    if kind:
        attributes["class"] = " ".join(f"nc-{each}" for each in kind.split())
    pairs = Markup().join(Markup(' {}="{}"').format(*pair) for pair in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, pairs, Markup().join(map(escape, children)))
