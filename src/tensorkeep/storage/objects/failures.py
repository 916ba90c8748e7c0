"""What a failed request means, in words that hold no secret.

obstore's errors quote the URL and the server's reply. A URL can hold a signature, and S3 quotes the
access key and the session token back. So only chosen parts are kept, and the error itself is dropped.
"""

import errno
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from obstore.exceptions import GenericError, JoinError, NotSupportedError, UnauthenticatedError

from tensorkeep.errors import CheckpointError, NotFoundError, StorageError
from tensorkeep.storage.objects.aws import NO_CREDENTIALS

_STATUS = re.compile(r"status code: (\d{3})|(Received redirect)")
_CODE = re.compile(r"<Code>([\w.]{1,64})</Code>")
# How obstore reports one object of a bulk delete: with S3's code, or with Azure's status.
_KEY_FAILED = re.compile(r"request failed for key .*\(code: (\w{1,64})\)", re.S)
_REGION = re.compile(r"<Region>([\w-]{1,64})</Region>")
_RETRIED = re.compile(r"after [1-9]\d* retries")
_URL = re.compile(r"(https?://)(?:[^/\s]*@)?([^/?\s]*)\S*")
_CAUSE = re.compile(r"TimedOut|Connection(Refused|Reset)|IncompleteBody|dns error|InvalidCertificate")
# Where obstore asks for credentials when it was given none.
_MACHINE_IDENTITY = re.compile(r"/computeMetadata/|/metadata/identity/")
_PASSING_CODES = re.compile(
    r"RequestTimeout.*|.*Throttl.*|SlowDown|(Request|Bandwidth)LimitExceeded|PriorRequestNotComplete|InternalError"
    r"|ServiceUnavailable|IncompleteBody|BadDigest|ConditionalRequestConflict|OperationAborted"
)


@dataclass(frozen=True)
class Failure:
    reason: str
    advice: str
    passing: bool = False
    missing: bool = False
    number: int = errno.EIO
    # What the server answered, if it did.
    status: int | None = None
    # Whether there were no credentials to send it with.
    unsigned: bool = False
    # Whether a plainer form of the request may work.
    unsupported: bool = False
    # For a bucket in another region: that region if the reply names it, and the URL that was asked.
    region: str | None = None
    misdirected: str | None = field(default=None, repr=False)

    def error(self, action: str, location: str) -> CheckpointError:
        kind = NotFoundError if self.missing and action == "read" else StorageError
        return kind(self.number, f"Cannot {action} {location}: {self.reason}. {self.advice}".rstrip())


def diagnose(error: BaseException, secrets: Sequence[str]) -> Failure:
    if type(error).__name__ == "PanicException":
        return Failure(
            "the request could not be formed",
            "Look for a stray space or line break in the credentials, the region and the endpoint.",
        )
    text, _, details = str(error).partition("\n\nDebug source")
    if isinstance(error, NotImplementedError | NotSupportedError):
        return Failure(redact(text, secrets), "Check storage_options.", unsupported=True)
    if answered := _STATUS.search(text):
        code = match[1] if (match := _CODE.search(text)) else ""
        failure = _refusal(int(answered[1] or 301), code, text, secrets)
    elif one := _KEY_FAILED.search(text):
        status = int(one[1]) if one[1].isdigit() else 403 if one[1] == "AccessDenied" else 400
        is_missing = status == 404 and "container" not in text.rpartition(": The")[2]
        failure = _refusal(status, "BlobNotFound" if is_missing else one[1].lstrip("0123456789"), text, secrets)
    else:
        failure = _no_answer(error, text, details, secrets)
    # obstore has spent the time for retries already.
    return replace(failure, passing=False) if _RETRIED.search(text) else failure


def _no_answer(error: BaseException, text: str, details: str, secrets: Sequence[str]) -> Failure:
    reason = redact(text, secrets)
    if cause := _CAUSE.search(details):
        reason += f" ({cause[0]})"
    if isinstance(error, UnauthenticatedError):
        reason = "there are no valid credentials: " + reason.rpartition("credential provider: ")[2]
        advice = "" if NO_CREDENTIALS[:20] in reason else "Sign in again, or check the credentials."
        return Failure(reason, advice, number=errno.EACCES, unsigned=True)
    if "InvalidCertificate" in details:
        advice = "Name the authority's certificate in AWS_CA_BUNDLE, or as root_certificate in client_options."
        return Failure(reason, advice)
    if "/latest/api/token" in text:
        advice = NO_CREDENTIALS
    elif _MACHINE_IDENTITY.search(text):
        advice = "No credentials are set: put them in the environment or in storage_options."
        if "/identity/" in text:
            advice += " A sign-in with `az login` is found if azure-identity is installed."
    else:
        advice = "Check the endpoint and the network."
    return Failure(reason, advice, passing=isinstance(error, GenericError | JoinError))


def _refusal(status: int, code: str, text: str, secrets: Sequence[str]) -> Failure:
    reason = f"the server answered {status} {redact(code, secrets)}".rstrip()
    failure = partial(Failure, reason, status=status)
    # A bare 404 is not enough: a missing bucket and a wrong endpoint give that too.
    if code in ("NoSuchKey", "BlobNotFound"):
        return Failure("there is no such object", "", missing=True, number=errno.ENOENT, status=status)
    if status in (408, 429) or (status >= 500 and status not in (501, 507)) or _PASSING_CODES.fullmatch(code):
        return failure("Try again later, or raise retry_config in storage_options.", passing=True)
    if status in (401, 403):
        advice = "Check the credentials, and that they may list, read, write and delete there."
        return failure(advice, number=errno.EACCES)
    if status == 507:
        return failure("Make room in the store.", number=errno.ENOSPC)
    if status == 404:
        return failure("Check the bucket's name and the endpoint; tensorkeep creates no buckets.")
    region = match[1] if (match := _REGION.search(text)) else None
    if status == 301 or region or code in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException"):
        advice = f"The bucket is in another region{f', {region}' if region else ''}. "
        advice += "Set AWS_REGION, or region in storage_options, and check the endpoint."
        return failure(advice, region=region, misdirected=url[0] if (url := _URL.search(text)) else "")
    advice = "The server lacks this call." if status in (405, 501) else "Check the endpoint and the credentials."
    return failure(advice, unsupported=status in (400, 405, 501) and "Token" not in code)


def redact(text: str, secrets: Sequence[str]) -> str:
    """The first line of `text`, without `secrets` and with each URL cut down to its host."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return _URL.sub(r"\1\2", text.partition("\n")[0]).rstrip(". ")[:400]
