"""Tells what may be a secret, so that messages and pickles can leave it out."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from padwise._util.pickling import HoldsSecrets, MissingSecret

#: The user and password of a URL. People paste passwords that hold "/" or "?" without escaping
#: them, so a colon starts one unless it starts a port, or the "::" of a chain of URLs.
USER = re.compile(
    r"""(?ix) (?<=://) (?:
        [^/?\#\s]*
        | [^/?\#\s:@\[]* : (?! : | \d* [/?\#] ) [^@\s]* (?: @ [^/?\#\s]* )?
        | (?: (?<=s3://) | (?<=s3a://) | (?<=gs://) | (?<=gcs://) ) [^/\s:]* : [^@\s]*
    ) @"""
)
#: File systems also name a path without its scheme.
_USER_OF_PATH = re.compile(r"""(?<![^\s'"/:])[^\s'"/:]+:(?!//)[^\s'"]*@""")
_QUERY = re.compile(r"(://[^?\s]*)\?\S*|\?[\w.%-]+=\S*")

SECRET_KEY = re.compile(r"(?i)sig|token|secret|key|pass|pw|auth|cred|cookie|session|code|pin|otp")
_PLAIN_KEY = re.compile(
    r"""(?ix) download | dl | raw | inline | export | format | output | type | alt | id | gid
    | file(name)? | name | path | v | ver | version(id)? | rev(ision)? | ref(_type)? | branch
    | split | config | subset | lang(uage)? | date | sheet | dataset | encoding | charset
    | user-agent | accept.* | content-type | endpoint.* | region.* | scheme | host | proxy
    | user(name)? | account_name | profile | project | .*timeout | retry_strategy | get_client
    | .*protocol | cache_storage | .*cache_type | tls_ca_file_path"""
)
_PLAIN_VALUE = re.compile(r"(?i)yes|no|[0-9.]{0,5}")
#: The key under which the storage options of a pickle list those that were left out.
_WITHHELD = "padwise.withheld"


def without_secrets(text: str) -> str:
    """Returns `text` with the user, password and query removed from every URL.

    This is meant for the messages of other libraries, which may also name the target of a redirect.
    """
    return _USER_OF_PATH.sub("", _QUERY.sub(r"\1", USER.sub("", text)))


def _may_be_secret(key: str, value: object) -> bool:
    """Returns whether an option or a query's pair is not known to be harmless.

    A secret can go by any name, so "download=true" and "page=2" are harmless, but "k=abc" is not.
    """
    if str(value).lower() in ("none", "true", "false") or (key, str(value)) == ("token", "anon"):
        return False
    if _PLAIN_KEY.fullmatch(key):
        text = unquote(str(value))
        return without_secrets(text) != text or (isinstance(value, str) and ";" in text)
    if SECRET_KEY.search(key):
        return True
    return not (isinstance(value, int | float) or _PLAIN_VALUE.fullmatch(str(value)))


def secret_of_query(query: str) -> str | None:
    """Returns a phrase that names the first possible secret in `query`, or None if it has none."""
    for pair in filter(None, query.removeprefix("?").split("&")):
        key, _, value = pair.partition("=")
        if not value.strip("="):
            # Text without a value may itself be a secret, so the phrase must not quote it.
            if not _PLAIN_KEY.fullmatch(key):
                return "the signature or token in its query"
        elif _may_be_secret(key, value):
            return f"the signature or token {key!r} in its query"
    return None


def missing(name: str, secret: str) -> MissingSecret:
    """Returns the error for a source that is used after a pickle left its secret out."""
    return MissingSecret(
        f"{name} needs {secret}, which a pickle does not hold; open the source again with its "
        "credentials, or keep those in the environment or in ~/.netrc"
    )


class StorageOptions(HoldsSecrets, dict[str, Any]):
    """The user's `storage_options`. If some are secret, a pickle holds only the names of those."""

    def _reduce_with_secrets(self) -> tuple[Any, ...]:
        return StorageOptions, (dict(self),)

    def _reduce_without_secrets(self) -> tuple[Any, ...]:
        withheld = self.get(_WITHHELD) or list(_secret_keys(self))
        return dict, ({_WITHHELD: withheld} if withheld else dict(self),)


def require_whole(url: str, options: Mapping[str, Any]) -> None:
    """Raises MissingSecret if `options` come from a pickle that left some of them out."""
    if _WITHHELD in options:
        keys = " and ".join(map(repr, options[_WITHHELD]))
        raise missing(without_secrets(url), f"{keys} in storage_options")


def _secret_keys(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping) and not SECRET_KEY.search(str(key)):
            yield from _secret_keys(value)
        elif _may_be_secret(str(key), value):
            yield str(key)
