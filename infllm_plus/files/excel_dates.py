"""A workbook's dates as its number formats show them. anydoc formats numbers, but gives every date as 2024-03-01."""

import re
from datetime import datetime, timedelta

# Excel's built-in formats of dates and times. The others follow the reader's region, and come as 2024-03-01.
BUILT_IN_FORMATS = {
    "15": "d-mmm-yy",
    "16": "d-mmm",
    "17": "mmm-yy",
    "18": "h:mm AM/PM",
    "19": "h:mm:ss AM/PM",
    "20": "h:mm",
}
_DATE_CODE = re.compile(r'(?i)"[^"]*"|\\.|\[[^]]*]|[_*].|AM/PM|y+|m+|d+|h+|s+|.')


def date_parts(code: str) -> list[str]:
    """The parts of a format such as `d mmm yyyy`. There are none for numbers, durations and fractions of a second."""
    parts = _DATE_CODE.findall(code.split(";")[0])
    is_other = any(re.fullmatch(r"(?i)[0#?eg]|\[[hms]+]", part) for part in parts)
    return [] if is_other or not any(part[0] in "ymdhYMDH" for part in parts) else parts


def shown_date(days: float, parts: list[str]) -> str:
    """`days` counts from the start of 1900, as in a cell."""
    moment = datetime(1899, 12, 30) + timedelta(seconds=round((days + (days < 60)) * 86400))  # Excel has 29 Feb 1900.
    hour = (moment.hour % 12 or 12) if "AM/PM" in map(str.upper, parts) else moment.hour
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    words = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    fields, shown = "".join(part[0].lower() if part[0] in "ymdhsYMDHS" else "" for part in parts), []
    at = 0
    for part in parts:
        letter = part[0].lower()
        if part.lower() in words:
            shown.append(moment.strftime(words[part.lower()]))
        elif letter in numbers:  # An m next to hours or seconds is minutes.
            is_minute = letter == "m" and (fields[:at].endswith("h") or fields[at + 1 :].startswith("s"))
            shown.append(f"{moment.minute if is_minute else numbers[letter]:0{min(len(part), 2)}}")
        elif letter not in "[_*":
            shown.append(str(moment.year) if letter == "y" else part.strip('"').removeprefix("\\"))
        at += letter in "ymdhs"
    return "".join(shown)
