"""Patterns for JSON Schema's string formats, and for those that pydantic adds.

Each aims to match only texts that validators accept, so it may leave out rare ones, such as a leap second. It must keep
every usual one: a model that cannot write the right value writes a wrong one.
"""

_HEX = "[0-9a-fA-F]"
_YEAR = r"(\d{3}[1-9]|\d\d[1-9]\d|\d[1-9]\d\d|[1-9]\d{3})"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_SPAN = r"T(\d{1,5}H(\d{1,6}M(\d{1,8}S)?)?|\d{1,6}M(\d{1,8}S)?|\d{1,8}S)"
_DAYS = r"(\d{1,4}Y(\d{1,4}M(\d{1,6}D)?)?|\d{1,4}M(\d{1,6}D)?|\d{1,6}D)"
_DURATION = rf"P({_DAYS}({_SPAN})?|{_SPAN}|\d{{1,5}}W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def _endings(bits: int) -> str:
    """Match the octets in which only the first `bits` may be set."""
    return f"({'|'.join(map(str, range(0, 256, 256 >> bits)))})"


_IPV6 = f"(({_GROUP}:){{7}}{_GROUP}|{'|'.join(f'{_groups(left)}::{_groups(7 - left)}' for left in range(8))})"
_IPV4_INTERFACE = rf"{_IPV4}/([12]?\d|3[0-2])"
_IPV6_INTERFACE = rf"{_IPV6}/([1-9]?\d|1[01]\d|12[0-8])"
# A network's address has no bit set beyond its prefix.
_IPV4_NETWORK = r"0\.0\.0\.0/0|" + "|".join(
    rf"({_OCTET}\.){{{whole}}}{_endings(bits)}(\.0){{{3 - whole}}}/{8 * whole + bits}"
    for whole in range(4)
    for bits in range(1, 9)
)
_IPV6_NETWORK = f"{_IPV6}/128|" + "|".join(f"{_groups(count)}::/{16 * count}" for count in range(8))

_LABEL_END = "([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_SUBDOMAIN = rf"([a-zA-Z0-9]{_LABEL_END}\.)"
_HOST = f"{_SUBDOMAIN}{{0,9}}[a-zA-Z]{_LABEL_END}"  # a name that ends in a number is read as an IP address
_MAILBOX = r"([\w'+-]{0,63}|([\w'+-]\.?){1,31})[\w+-]"
_EMAIL = f"{_MAILBOX}@{_SUBDOMAIN}{{1,9}}[a-zA-Z]{{2,24}}"
_URL_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_USER = r"[\w.~-]{1,32}(:[\w.~!$*+-]{0,32})?@"
_URL_HOST = rf"([\w-]{{1,63}}\.){{0,9}}[a-zA-Z][\w-]{{0,62}}|{_IPV4}|\[{_IPV6}\]"
_PORT = r"[1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]"
_PLACE = f"//({_USER})?({_URL_HOST})(:({_PORT}))?([/?]{_URL_TEXT})?(#{_URL_TEXT})?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]{0,31}"
_URI = f"{_SCHEME}:({_PLACE}|(///|[a-zA-Z0-9+?]){_URL_TEXT}(#{_URL_TEXT})?)"
_URI_REFERENCE = rf"{_URI}|/?[\w.~-]+([/?]{_URL_TEXT})?(#{_URL_TEXT})?"
_REGEX_ATOM = r"([^\\^$.|?*+()\[\]{}]|\.|\\[dDwWsS\\^$.|?*+()\[\]{}/-]|\[\^?(a-z|A-Z|0-9|[\w .,:@%+])+-?\])"
_REGEX_REPEAT = r"([?*+]|\{\d{1,2},?\}|\{[01],[1-9]\d?\})?"
_REGEX_RUN = rf"({_REGEX_ATOM}{_REGEX_REPEAT}|\|)*"


def _uuid(version: str, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


LONGEST = {"hostname": 253, "idn-hostname": 253, "email": 254, "idn-email": 254}  # which no short pattern can say
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "time-delta": _DURATION,
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version)) for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    **dict.fromkeys(("hostname", "idn-hostname"), _HOST),
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    "name-email": f"([a-zA-Z]+ )+<{_EMAIL}>|{_EMAIL}",
    "http-url": f"https?:{_PLACE}",
    **dict.fromkeys(("uri", "iri", "url"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    "multi-host-uri": f"{_SCHEME}:{_PLACE}",
    "json-pointer": "(/([^~/]|~[01])*)*",
    "regex": rf"\^?({_REGEX_RUN}|\({_REGEX_RUN}\){_REGEX_REPEAT})*\$?",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?\d{1,15}(/[1-9]\d{0,14})?",
    "color": f"#{_HEX}{{6}}",
}
