"""Any text, as source that pdfLaTeX sets with no package and no change of font encoding."""

import re
import unicodedata

from pylatexenc.latexencode import UnicodeToLatexEncoder

_ENCODER = UnicodeToLatexEncoder(unknown_char_warning=False)
_OWN = {
    # At the start of a row, the command that ended the last would take these as its own.
    **{each: f"{{{each}}}" for each in "[]*"},
    "±": r"$\pm$",  # as authors type it
    # LaTeX's default fonts have other glyphs in these places.
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
}
# pylatexenc knows many more, but their commands need a package or another font encoding.
_IN_DEFAULT_FONTS = re.compile(
    r"(?![ÐÞðþĄąĐđĘęĮįŉŊŋŲų])[ -~À-ž\u0391-\u03c9µ±≤≥→\N{EN DASH}\N{EM DASH}]"
)


def escape(text: str) -> str:
    """LaTeX source for a text. A character that LaTeX's own fonts lack shows as its code point."""
    source = "".join(map(_character, unicodedata.normalize("NFC", text)))
    return re.sub("-(?=-)", "-{}", source)  # or two hyphens would become a dash


def _character(character: str) -> str:
    source = _OWN.get(character) or _ENCODER.unicode_to_latex(character)
    is_set = _IN_DEFAULT_FONTS.match(character) and source.isascii()
    return source if is_set else f"{{[}}U+{ord(character):04X}{{]}}"
