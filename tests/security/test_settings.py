"""Files of tokens and certificates as people save them, and the rule for listening."""

import pytest

from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch._internal.security import rights
from rankwatch._internal.security.credentials import Credentials
from rankwatch._internal.security.guard import Guard
from rankwatch._internal.security.rights import Caller, Right, Tokens
from rankwatch._internal.security.secrets import Secret
from rankwatch._internal.security.tls import KeyPair
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.security import ClientOptions, ServerOptions

TOKEN = "secret-0123456789abcdef"


def tokens(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return Tokens(Secret("tokens", path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_tokens_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = f"# on call\r\n\r\n  team\tRead, capture   {TOKEN} \r\n"
    read = tokens(tmp_path / "tokens", text, encoding)
    assert read.find(TOKEN) == Caller("team", {Right.READ, Right.CAPTURE})
    assert read.find("") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOKEN, "line 1: write a name"),
        (f"\nteam {TOKEN} read", "line 2: the rights are read"),
        ("team read secret", "at least 16"),
        (f"a read {TOKEN}\nb agent {TOKEN}", "same token"),
        ("# none yet", "lists no token"),
        ("\n", "is empty"),
        ("secret" * 200_000, "too large"),
    ],
    ids=range(7),
)
def test_a_bad_file_of_tokens_is_refused_without_showing_a_token(tmp_path, text, message):
    with pytest.raises(RankwatchError, match=message) as refusal:
        tokens(tmp_path / "tokens", text)
    assert "secret-" not in str(refusal.value)


def test_a_changed_file_holds_and_a_broken_one_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(rights, "_REREAD_S", -1)
    read = tokens(tmp_path / "tokens", f"old read {TOKEN}")
    (tmp_path / "tokens").write_text(f"new read {TOKEN}2")
    assert (read.find(TOKEN), read.find(f"{TOKEN}2").name) == (None, "new")
    (tmp_path / "tokens").write_text("")
    assert read.find(f"{TOKEN}2")
    assert read


def test_certificates_that_cannot_be_used_are_named(pki, tmp_path):
    for options, message in [
        (ServerOptions(tls_cert=pki.server.cert), "go together"),
        (ServerOptions(tls_cert=pki.server.cert, tls_key=pki.client.key), "its own key"),
        (ServerOptions(tls_cert=tmp_path / "absent", tls_key=pki.server.key), "No such file"),
        (ServerOptions(client_ca=pki.ca), "needs --tls-cert"),
    ]:
        with pytest.raises(RankwatchError, match=message):
            options.guard()
    with pytest.raises(RankwatchError, match=r"--tls-ca .* no PEM certificate"):
        Endpoint.parse("127.0.0.1:1", ClientOptions(tls_ca=pki.server.key).credentials())


def test_beyond_loopback_a_port_needs_both_encryption_and_authentication(pki, monkeypatch):
    identity = KeyPair("tls", pki.server.cert, pki.server.key)
    certified = Guard(identity=identity, client_ca=pki.ca)
    assert certified.protects(certificates=True)
    assert not certified.protects(certificates=False)
    assert not Guard(identity=identity).protects(certificates=True)
    monkeypatch.setenv("RANKWATCH_TOKENS", f"team read {TOKEN}")
    assert Guard(identity=identity).protects(certificates=False)
    with pytest.raises(RankwatchError, match="--tls-cert"):
        Guard().listen("0.0.0.0:0", "--http")


def test_a_token_never_leaves_the_machine_unencrypted_unless_asked(monkeypatch):
    monkeypatch.setenv("RANKWATCH_TOKEN", TOKEN)
    with pytest.raises(RankwatchError, match="unencrypted"):
        Endpoint("gateway.example:7417").metadata()
    for endpoint in Endpoint("localhost:7417"), Endpoint("gateway.example:7417", Credentials(insecure=True)):
        assert endpoint.metadata() == (("authorization", f"Bearer {TOKEN}"),)
