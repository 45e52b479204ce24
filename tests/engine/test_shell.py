import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.engine.execute.shell import render

SHELLS = [shell for shell in ("/bin/sh", shutil.which("bash")) if shell]
PLACES = [  # Each prints <@>.
    "printf '<%s>' @",
    'printf %s "<@>" # it\'s @',
    "printf %s '<@>'",
    "printf %s \"`printf '<%s>' @`\"",
    'x=`printf %s "<@>"`; printf %s "$x"',
    "printf %s \"$(case a in a) printf '<%s>' @;; esac)\"",
    "cat <<END\n<@>\nEND",
    "cat <<-END\n\t<@>\n\tEND",
    "cat <<END\n$(printf '<%s>' @)\nEND",
    "cat <<END\n`printf '<%s>' @`\nEND",
    "cat <<'END'\n<@>\nEND",
    "cat <<\\END | cat\n<@>\nEND",
    'printf %s "$(cat <<"E D"\n<@>\nE D\n)"',
    ": <<A <<'B'\nit's \"\nA\n`(\nB\nprintf '<%s>' @",
    ": $((1 << 2)); printf '<%s>' @",
]
words = st.lists(st.sampled_from([*" '\"`$\\*;#()\n=é", "$(echo x)", "${HOME}", "a", "END"]), max_size=6)


def pieces(text, word):
    first, *rest = text.split("@")
    return [first, *(piece for part in rest for piece in ([word], part))]


@pytest.mark.parametrize("place", PLACES)
@given(words.map("".join), st.sampled_from(SHELLS))
def test_a_substitution_gives_the_same_text_everywhere(place, word, shell):
    if "\nEND\n" in word and ("'END'" in place or "\\END" in place):
        with pytest.raises(UserError, match="would end the here-document"):
            render(pieces(place, word))
        return
    printed = subprocess.check_output([shell, "-c", render(pieces(place, word))], encoding="utf-8")
    assert printed.rstrip("\n") == f"<{word}>"


@pytest.mark.parametrize(
    ("place", "word", "said"),
    [
        ("cat <<'END'\n@\necho ran\nEND", "END", "would end the here-document"),
        ("cat <<@\nx", "END", "cannot name a here-document's last line"),
        ("echo $((@))", "a[$(echo)]", "is no number"),
        ("echo `echo \\`echo @\\``", "a b", "escaped quote inside backticks"),
        ("echo \\@", "a b", "after a backslash"),
    ],
)
def test_where_that_cannot_hold_it_is_refused(place, word, said):
    with pytest.raises(UserError, match=said):
        render(pieces(place, word))
