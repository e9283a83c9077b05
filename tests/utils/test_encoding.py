import io
import subprocess
import sys

import pytest

from pipetrain.utils.encoding import as_text, decode, detect_encoding
from pipetrain.utils.errors import RefusedError

ENGLISH = "The quick brown fox jumps over the lazy dog.\n"
SAMPLES = {
    "cp1250": "Dziękuję, proszę usiąść. Właśnie skończyłem pracę.\n",
    "cp1251": "Привет, как дела? Сегодня хорошая погода.\n",
    "cp1252": "Un café très naïve, déjà à côté.\n",
    "gb18030": "今天天气很好。我们一起去公园散步吧。\n",
}


@pytest.mark.parametrize("lead", [0, 50_000])
@pytest.mark.parametrize("encoding", SAMPLES)
def test_a_code_page_is_found_however_late_its_first_letter(encoding, lead):
    assert detect_encoding((ENGLISH * lead + SAMPLES[encoding] * 20).encode(encoding)) == encoding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_config_file_may_be_any_unicode(encoding):
    text = ENGLISH + SAMPLES["cp1250"]
    assert decode(text.replace("\n", "\r\n").encode(encoding), "a.yaml") == text


def test_a_config_file_in_a_code_page_is_refused():
    with pytest.raises(RefusedError, match=r"a.yaml, line 2: byte 0xE9 is not valid utf-8. Save the file as UTF-8"):
        decode((ENGLISH + SAMPLES["cp1252"]).encode("cp1252"), "a.yaml")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "fault"), [("utf-8-sig", b"\xff"), ("utf-16", b"\xdc\xdc"), ("cp932", b"\x81 ")])
def test_a_byte_that_does_not_decode_is_refused_with_its_line(encoding, fault, newline):
    raw = (f"日本{newline}" * 300_000).encode(encoding) + fault + b"more"
    refusal = pytest.raises(RefusedError, match=rf"a.txt, line 300001: byte 0x{fault[0]:02X} .* {encoding}. Advice")
    with refusal, as_text(io.BytesIO(raw), encoding, "a.txt", "Advice") as text:
        list(text)


def test_plain_ascii_does_not_load_chardet():
    code = "import sys, pipetrain.utils.encoding as e; e.decode(b'a: 1', ''); sys.exit('chardet' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60, check=False).returncode == 0
