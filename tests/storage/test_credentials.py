"""Sign-ins that the clouds' own commands accept. Every service that a library could ask is on loopback, or off."""

import hashlib
import json
import pickle
import shutil
import ssl
import subprocess
import sys
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import tensorkeep as tk
from tensorkeep.errors import StorageError
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.objects import aws, s3
from tests.clouds import NOWHERE
from tests.minio import ACCESS_KEY, SECRET_KEY
from tests.storage.drive import MIB, noise, write
from tests.storage.proxy import proxied, refusal

KEYS = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
WRONG_KEYS = "aws_access_key_id = other\naws_secret_access_key = other\n"
ROLE = "arn:aws:iam::123456789012:role/train"
START_URL = f"{NOWHERE}/start"


@pytest.fixture
def config(proxy, tmp_path, monkeypatch):
    """The file ~/.aws/config of a user whose every AWS service is the proxy."""
    pytest.importorskip("botocore")
    (folder := tmp_path / ".aws").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_CONFIG_FILE")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.options["endpoint"])
    # With this set, obstore would be left to find the credentials. AWS_EC2_METADATA_DISABLED stays.
    monkeypatch.delenv("AWS_METADATA_ENDPOINT")
    return folder / "config"


def signed_in(root, options=None):
    store = place_at(root, options).store
    # Without a provider, obstore would turn to the machine's identity service.
    assert store.bucket.settings.credential_provider
    return store


def assert_works(store):
    write(store, "file", noise(MIB))
    assert store.get("file", MIB) == noise(MIB)


@pytest.mark.parametrize("way", ["default", "variable", "option", "fsspec"])
def test_a_profile_gives_the_keys_and_the_region(config, proxy, minio, monkeypatch, way):
    name = "default" if way == "default" else "profile team"
    others = "" if way == "default" else f"[default]\n{WRONG_KEYS}"
    config.write_text(f"{others}[{name}]\n{KEYS}region = eu-north-1\n")
    if way == "variable":
        monkeypatch.setenv("AWS_PROFILE", "team")
    if way == "option":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other")
    options = {"option": {"profile": "team"}, "fsspec": {"profile": "team", "anon": False}}.get(way)

    assert_works(signed_in(minio.new_root(), options))

    assert all("/eu-north-1/" in request.headers["authorization"] for request in proxy.requests)


def test_a_profile_gives_the_endpoint_and_survives_a_pickle(config, proxy, minio, monkeypatch):
    config.write_text(f"[profile team]\n{KEYS}endpoint_url = {proxy.options['endpoint']}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    root, options = minio.new_root(), {"profile": "team"}
    assert signed_in(root, options).bucket.settings.config["endpoint"] == proxy.options["endpoint"]
    tk.save({"step": 7}, root, storage_options=options)

    assert pickle.loads(pickle.dumps(tk.open(root, storage_options=options)))["step"] == 7


def test_keys_in_the_environment_come_before_the_profile(config, minio, monkeypatch):
    config.write_text(f"[default]\n{WRONG_KEYS}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)

    assert_works(place_at(minio.new_root()).store)


def test_a_profile_may_run_a_program_for_its_keys(config, minio):
    keys = config.with_name("keys.json")
    keys.write_text(json.dumps({"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}))
    config.write_text(f"[default]\ncredential_process = cat {keys}\n")

    assert_works(signed_in(minio.new_root()))


def test_sso_asks_for_a_sign_in_and_then_works(config, proxy, minio, monkeypatch):
    cache = config.with_name("sso") / "cache"
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(cache))
    config.write_text(
        f"[default]\nsso_start_url = {START_URL}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = train\n"
    )
    role = {"accessKeyId": ACCESS_KEY, "secretAccessKey": SECRET_KEY, "sessionToken": "", "expiration": 4 * 10**12}
    reply = 200, {}, json.dumps({"roleCredentials": role}).encode()
    proxy.intercept = lambda request: request.headers.get("x-amz-sso_bearer_token") == "signed-in" and reply

    with pytest.raises(StorageError, match=r"SSO.*Sign in again"):
        signed_in(minio.new_root()).list()

    cache.mkdir(parents=True, exist_ok=True)
    token = {"accessToken": "signed-in", "expiresAt": "2099-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(START_URL.encode()).hexdigest()}.json").write_text(json.dumps(token))
    assert_works(signed_in(minio.new_root()))
    assert len(proxy.seen("/federation/credentials")) == 1


@pytest.mark.parametrize("way", ["AssumeRole", "AssumeRoleWithWebIdentity", "container"])
def test_a_role_gives_the_keys(config, proxy, minio, monkeypatch, way):
    keys = {"AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY, "Expiration": "2099-01-01T00:00:00Z"}
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
    reply = f"<Reply><{way}Result><Credentials>{fields}<SessionToken/></Credentials></{way}Result></Reply>"
    if way == "AssumeRole":
        config.write_text(f"[default]\nrole_arn = {ROLE}\nsource_profile = user\n[profile user]\n{WRONG_KEYS}")
    elif way == "AssumeRoleWithWebIdentity":
        (token := config.with_name("token")).write_text("the pod's")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
        monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    else:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{proxy.options['endpoint']}/")
        reply = json.dumps(keys | {"Token": ""})
    proxy.intercept = lambda request: request.line.endswith(" /") and (200, {}, reply.encode())

    assert_works(signed_in(minio.new_root()))

    assert len(proxy.seen(" /$")) == 1


def test_a_role_is_asked_for_in_the_region_that_is_set(config, proxy, minio, monkeypatch):
    config.write_text(f"[default]\nrole_arn = {ROLE}\nsource_profile = user\n[profile user]\n{WRONG_KEYS}")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    proxy.intercept = lambda request: refusal(403, "AccessDenied")

    with pytest.raises(StorageError, match="AssumeRole"):
        signed_in(minio.new_root()).list()

    assert "/eu-north-1/sts/" in proxy.requests[0].headers["authorization"]


@pytest.mark.parametrize("size", [9, MIB])
def test_credentials_that_have_worked_are_asked_for_again_when_their_renewal_fails(proxy, size):
    outages = []

    def provider():
        if outages:
            raise outages.pop()
        return {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY, "expires_at": datetime.now(UTC)}

    options = {name: proxy.options[name] for name in ("endpoint", "retry_config")} | {"credential_provider": provider}
    store = signed_in(proxy.upstream.new_root(), options)
    outages += [ConnectionError("the service is down")]
    with pytest.raises(StorageError, match="no valid credentials"):
        store.put("file", noise(size))
    store.put("file", b"old")

    outages += [ConnectionError("the service is down")] * 2
    store.put("file", noise(size))

    assert not outages and store.get("file", size) == noise(size)


@pytest.mark.parametrize("query", ["", "uploads=", "partNumber=2&uploadId=a%2Bb%2F.~"])
def test_an_upload_is_signed_as_botocore_signs_it(query):
    botocore = pytest.importorskip("botocore.auth")
    url, digest = f"{NOWHERE}/bucket/my%20run/%C3%A9%2B~?{query}", hashlib.sha256(b"data").hexdigest()
    keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY, "token": "a/b+c=="}

    headers = s3.Signer(lambda: keys).headers("PUT", urlsplit(url), "eu-north-1", digest)

    ours = headers.pop("authorization").rpartition("=")[2]
    request = pytest.importorskip("botocore.awsrequest").AWSRequest("PUT", url, headers)
    request.context["timestamp"] = headers["x-amz-date"]
    theirs = botocore.S3SigV4Auth(SimpleNamespace(secret_key=SECRET_KEY), "s3", "eu-north-1")
    assert ours == theirs.signature(theirs.string_to_sign(request, theirs.canonical_request(request)), request)


def test_what_is_missing_is_named(config, minio, monkeypatch):
    with pytest.raises(ValueError, match=r"absent.*AWS_PROFILE"):
        place_at(minio.new_root(), {"profile": "absent"})
    with pytest.raises(StorageError, match="No credentials are set"):
        signed_in(minio.new_root()).list()

    monkeypatch.setattr(aws, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install botocore"):
        place_at(minio.new_root(), {"profile": "team"})
    with pytest.raises(StorageError, match="if botocore is installed"):
        signed_in(minio.new_root()).list()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_a_private_certificate_is_refused_until_it_is_named(minio, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    make += ["-subj", "/CN=store", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*make, "-addext", "basicConstraints=critical,CA:FALSE"], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)

    with proxied(minio, tls) as proxy:
        options = proxy.options | {"endpoint": proxy.options["endpoint"].replace("http:", "https:")}
        for call in (lambda store: store.list(), assert_works):
            with pytest.raises(StorageError, match="AWS_CA_BUNDLE"):
                call(place_at(minio.new_root(), options).store)

        assert_works(place_at(minio.new_root(), options | {"client_kwargs": {"verify": str(cert)}}).store)
        assert_works(
            place_at(minio.new_root(), options | {"client_options": {"root_certificate": cert.read_bytes()}}).store
        )
        monkeypatch.setenv("AWS_CA_BUNDLE", str(cert))
        assert_works(place_at(minio.new_root(), options).store)


@pytest.mark.server
def test_azure_sends_the_token_of_az_login(tmp_path, monkeypatch):
    pytest.importorskip("azure.identity", minversion="1.24")
    program = tmp_path / "az"
    program.write_text(
        f"#!{sys.executable}\nprint({json.dumps({'accessToken': 'signed-in', 'expires_on': 4 * 10**9})!r})"
    )
    program.chmod(0o755)

    # This leaves the machine's identity service out of azure-identity's chain.
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
    monkeypatch.delenv("AZURE_MSI_ENDPOINT")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    with proxied(SimpleNamespace()) as proxy:
        proxy.intercept = lambda request: refusal(404, "BlobNotFound")
        store = signed_in("az://data/run", {"account_name": "a", "endpoint": f"http://127.0.0.1:{proxy.server_port}"})

        with pytest.raises(tk.NotFoundError):
            store.get("file", 9)

    assert [request.headers["authorization"] for request in proxy.requests] == ["Bearer signed-in"]
