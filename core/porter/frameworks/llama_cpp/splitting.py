"""llama.cpp's pre-tokenizers, which split a text into words before byte-level BPE, and texts that tell them apart."""

from typing import Any, NamedTuple

_SHORT_FORMS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _like_llama3(numbers: str, signs: str = _SIGNS + r"[\r\n]*", letters: str = r"\p{L}+") -> str:
    return _either(_SHORT_FORMS, _LEAD + letters, numbers, signs, _SPACES)


class Splitter(NamedTuple):
    #: Each splits the pieces that the one before it left.
    patterns: tuple[str, ...]
    #: A word that is in the vocabulary is one token, whatever the merges say.
    ignores_merges: bool = False

    def as_step(self) -> dict[str, Any]:
        """The `pre_tokenizer` of a tokenizer.json that splits in this way."""
        steps: list[dict[str, Any]] = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return {"type": "Sequence", "pretokenizers": [*steps, to_bytes]}


#: By the value of `tokenizer.ggml.pre`.
SPLITTERS = {
    "gpt-2": Splitter((_GPT2,)),
    "smollm": Splitter((_DIGIT, _GPT2)),
    "llama-bpe": Splitter((_like_llama3(_THREE_DIGITS),), ignores_merges=True),
    "smaug-bpe": Splitter((_like_llama3(_THREE_DIGITS),)),
    "qwen2": Splitter((_like_llama3(_DIGIT),)),
    "qwen35": Splitter((_like_llama3(_DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r"[\p{L}\p{M}]+"),)),
    "seed-coder": Splitter((_like_llama3(_DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "tekken": Splitter((_either(*_BY_CASE, _DIGIT, _SIGNS + r"[\r\n/]*", _SPACES),), ignores_merges=True),
    "gpt-4o": Splitter(
        (_either(*(f"{word}{_SHORT_FORMS}?" for word in _BY_CASE), _THREE_DIGITS, _SIGNS + r"[\r\n/]*", _SPACES),)
    ),
    "deepseek-coder": Splitter(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
    "deepseek-v3": Splitter(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            _either(
                r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES
            ),
        )
    ),
    "falcon": Splitter((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
    "default": Splitter((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
}
#: Other names for the same ways to split.
SYNONYMS = {
    **dict.fromkeys(("llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "lfm2"), "llama-bpe"),
    **dict.fromkeys(("phi-2", "mpt", "olmo", "jais", "granite-docling"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"), "smollm"),
    **dict.fromkeys(("deepseek-r1-qwen", "stablelm2", "hunyuan", "megrez"), "qwen2"),
    "dbrx": "smaug-bpe",
    "llama4": "gpt-4o",
}
AWKWARD_TEXTS = (
    "The harbour is quiet.", "hello", " hello", "  two spaces", "trailing space ", "trailing spaces   ", " ", "  ",
    "   a", "\n", "\n\n", "\n\n\nnew", "\t", "a\tb\t\tc", " \n", "a \n b", "one\r\ntwo\r\n\r\n", "end.\n\nNext",
    "x\n    y\n\t z", "1", "12", "123", "1234", "12345678", " 1921", "in 2048 or 3.50, 1,000,000", "a1b22c333",
    "  42\n7", "0x1F 1e-5", "it's we'd I'll they've I'm you're don't", "IT'S WE'LL DON'T", "'quoted' ''twice''",
    "rock'n'roll o'clock", "camelCase PascalCase HTTPServer snake_case", "a.b(c)[d]{e}", "...?!", "wait -- what?!\n",
    "#include <stdio.h>\n", "a/b//c;\n//\n/d", "x = [1024, 2048]  # a comment", "$5 +6 =7 ^8 ~9 |0 `a`",
    "if (a <= b && c != d) {\n\treturn;\n}\n", "https://example.org/a?b=1&c=2", '(parenthesis) "quotes" @name #tag',
    "naïve café über Ångström", "e\u0301 n\u0303", "Привет, как дела?", "Καλημέρα κόσμε", "今天天气很好。",
    "東京タワーへ行きます", "안녕하세요 세계", "مرحبا بالعالم", "नमस्ते दुनिया", "สวัสดีครับ", "English中文123русский",
    "½ ² ٣ Ⅳ", "€5 £6 ©™ → ≠", "🙂 ok 🚀🚀", "👩\u200d🔬 ❤️", "a\u00a0b\u2003c", "“curly” ‘quotes’ — dash…",
    "aaaaaaaaaaaaaaaa ======== --------",
)  # fmt: skip
