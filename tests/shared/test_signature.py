import json

import pytest

from pleura_shared.errors import PleuraError
from pleura_shared.identity import fingerprint, own_key
from pleura_shared.model.file import Model
from pleura_shared.model.signature import read_signer
from support import pleura


@pytest.fixture
def signed(tmp_path):
    key = own_key(tmp_path / "key")
    (tmp_path / "model").write_bytes(Model.load().to_bytes(key))
    return tmp_path / "model", fingerprint(key.public_key())


def test_inspect_names_the_signer_and_can_insist_on_one(signed, tmp_path):
    path, signer = signed
    assert json.loads(pleura("inspect", path, "--json", "--signer", signer.upper()))["signer"] == signer
    assert "Do not trust it" in pleura("inspect", path, "--signer", "0" * 32, status=1)
    Model.load(path).save(tmp_path / "stripped")
    assert "not signed" in pleura("inspect", tmp_path / "stripped")
    assert "signed by nobody" in pleura("inspect", tmp_path / "stripped", "--signer", signer, status=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content[:-4] + bytes([content[-4] ^ 1]) + content[-3:],
        lambda content: content.replace(b"lungs", b"liver", 1),
        lambda content: (
            content.replace(b"heads.0.", b"heads.x.").replace(b"heads.1.", b"heads.0.").replace(b".x.", b".1.")
        ),
    ],
)
def test_a_changed_weight_card_or_name_is_caught(signed, change):
    path, _ = signed
    path.write_bytes(change(path.read_bytes()))
    for read in (read_signer, Model.load):
        with pytest.raises(PleuraError, match="does not match its signature"):
            read(path)
