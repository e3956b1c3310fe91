"""The usual ways to word a request about a whole text. What they leave open, `routing.py` asks the model."""

import re

_LONGEST_REQUEST = 400  # In characters. Of a longer message, only the two ends can be the request.

# A word for the text itself, and that word as in "this report" or "the whole meeting".
TEXT_WORD = (
    r"(?:text|doc|document|book|novel|story|tale|report|paper|article|essay|file|pdf|meeting|transcript|notes"
    r"|contract|manual|log|thread|list|table|data|dataset|script|thing|content|piece|material|corpus)s?"
)
THE_TEXT = rf"(?:(?:the|this|these|my|our|that) (?:whole |entire |full |attached |above |given )?{TEXT_WORD}|this|it)"
# What may follow a request without narrowing it down, as in "... in the whole book, in total?".
NO_MORE = (
    rf"(?:,? (?:(?:in|of|from|for|across|throughout|within) (?:all of )?{THE_TEXT}|(?:in )?here|in total|in all"
    r"|overall|altogether|anywhere|throughout|please))*\s*(?:[.?!:](?!\w)|$)"
)
MENTIONED = (
    r"(?:(?:is |are |was |were |gets? |got )?(?:mentioned|named|cited|quoted|referenced|referred to|listed|brought up)"
    r"|(?:is|are) used|appears?|occurs?|(?:comes?|shows?|turns?|pops?) up)"
)
RECORD_WORD = (
    r"(?:records?|lines?|rows?|entry|entries|items?|reviews?|tickets?|requests?|messages?|e-?mails?|comments?|posts?"
    r"|tweets?|quer(?:y|ies)|questions?|responses?|answers?|complaints?|paragraphs?|sentences?|files?|pages?)"
)
_QUESTION_WORD = r"(?:wh(?:at|o|om|ose|ich|en|ere|y)|how)\b"
_ASKS = rf"(?:{_QUESTION_WORD}|(?:is|are|was|were|did|does|do|has|have|had)\b(?! you\b))"
# The start of an order: nothing, or politeness, or the sentence before it. "How did she list ..." has none.
_ORDER = r"(?:^|[.?!:,] |\b(?:please|pls|you|just|now|and|briefly|quickly|kindly) )"
_WANTS = r"(?:(?:give|write|make|provide|produce|create|compile|prepare|get|show|send|need|want|like)\b[^.?!]{0,40}?)"
_A_SUMMARY = r"(?:summary|overview|synopsis|gist|recap|rundown|abstract|outline|digest|pr[eé]cis|takeaways|highlights)"
_THE_POINTS = (
    r"(?:(?:main|key|major|central|overall|general|biggest|most important) (?:discussion )?(?:points?|ideas?|themes?"
    r"|topics?|takeaways?|findings|arguments?|message|conclusions|discussion|events)|plot|storyline|gist|themes)"
)
_MORE_OFTEN = r"(?:more|most|less|least)(?: often| frequently| times)?"

_PATTERNS = {
    "count": (
        rf"\bhow (?:many times|often|frequently)\b.*\b(?:{MENTIONED}|used|said|written){NO_MORE}",
        rf"\bhow (?:many times|often|frequently) (?:does|do|did) (?:{THE_TEXT}|the author) (?:mention|say|use|name)",
        r"\bhow (?:many times|often|frequently)\b.*\bthe (?:word|name|phrase|term|string)s?\b",
        r"\b(?:how many|number of|count(?: the| all)?) (?:mentions|occurrences|appearances of|instances of the word)",
        rf"{_ORDER}(?:count|tally)(?: up)? (?:the|all|how|every|each|[\"'“‘])|^word count\b",
        rf"\b(?:how many|what (?:share|fraction|percentage|proportion) of) (?:of )?(?:the |these )?(?:\w+ )?"
        rf"{RECORD_WORD} (?:in {THE_TEXT} )?(?:are|mention|contain|concern|ask|talk|deal|complain|relate|belong)\b",
        rf"\bhow many of (?:these|them) are\b|\bhow many (?:[\w-]+ ){{1,3}}?(?:{MENTIONED}|are there){NO_MORE}"
        rf"(?<!are there[.?!:])(?<!are there)",
        rf"\bhow many (?:[\w-]+ ){{1,3}}(?:in|does) (?:this|the (?:whole |entire )?{TEXT_WORD})\b(?: {TEXT_WORD})?"
        rf"(?: have| contain| mention| name| cite)?{NO_MORE}",
        rf"\b{MENTIONED} {_MORE_OFTEN}\b.* or |\b(?:are|is) there more (?:\w+ )?(?:\w+ or \w+ )?{RECORD_WORD}\b",
        r"(?:出现|出現|提到|提及).{0,12}(?:多少|几|幾)次|(?:出现|出現|提到|提及)的?次[数數]|何回.{0,8}(?:出|登場"
        r"|言及)|몇 번.{0,8}(?:나|언급|등장)",
        r"(?:combien de fois|wie oft|cu[aá]ntas veces|quantas vezes|quante volte|hoe vaak|сколько раз)\b.*"
        r"(?:appara|mention|erwähnt|genannt|\bvor\b|aparece|menciona|compare|appare|voor|упомина|встреча)",
    ),
    "summary": (
        rf"{_ORDER}(?:summ?[ae]ri[sz]e|sum (?:\w+ ){{0,3}}up|recap|retell|condense)\b|\btl[;:,]? ?dr\b",
        rf"{_ORDER}(?:{_WANTS}|(?:an? |the )?(?:(?!{_ASKS})[\w-]+ ){{0,2}})\b{_A_SUMMARY}\b(?! (?:for|says?)\b)",
        rf"\b(?:{_THE_POINTS}|{_A_SUMMARY})(?: discussed| covered| raised| made)?{NO_MORE}",
        rf"\bwhat(?:'s|s| is| was| are) {THE_TEXT} (?:all |mainly |mostly |basically )?about{NO_MORE}",
        rf"\bwhat (?:happens|happened|is discussed|was discussed) (?:in|at|during) {THE_TEXT}{NO_MORE}",
        rf"{_ORDER}(?:outline|describe|explain|walk me through) {THE_TEXT}(?: in \w+ \w+| briefly)?{NO_MORE}",
        r"总结|總結|概括|概述|摘要|梗概|大意|主要内容|主要內容|要約|あらすじ|まとめて|요약|줄거리|सारांश|لخص"
        r"|ملخص|özetle|tóm tắt",
        r"\b(?:résume[rz]?\b|un résumé|zusammenfass|fass\w* .{0,60}zusammen|resumen\b|res[uú]m[aeio]r?(?:me)? (?:el|la"
        r"|este|esta|todo|o|do)\b|riass[uo][mn]|samenvat|резюмир|перескаж|кратк\w+ (?:содержан|пересказ)|streść"
        r"|streszcz)",
        r"worum geht|de qu[eé] (?:se )?trata|de quoi (?:parle|traite)|di (?:che )?cosa (?:parla|tratta)"
        r"|do que (?:se )?trata"
        r"|waar gaat (?:dit|het) over|о ч[её]м (?:эт|кни|текст)|[讲講说說]的?[了是]?(?:些)?什[么麼]\W*$"
        r"|(?:中心思想|主旨|要点)",
        r"(?:points|idées|thèmes) (?:principa|cl[eé]s)|(?:ideas|ideias|puntos|pontos|temas) principa"
        r"|wichtigsten punkte",
    ),
    "list": (
        rf"{_ORDER}(?:list|enumerate|catalog(?:ue)?|itemi[sz]e) (?!(?:the )?(?:an?|one|two|three|four|five|some|\d+) )",
        rf"{_ORDER}(?:name|give|find|show|extract|collect|gather|identify|get|pull(?: out)?|tell"
        rf"|write down)(?: me| us)?"
        r" (?:all|every|each)(?:one|body|thing)?\b(?! about| you)",
        rf"{_ORDER}{_WANTS}\blist of\b|\b(?:what|who|which) (?:are|were) all\b",
        rf"^(?:who|what) (?:are|were) the (?:\w+ )?(?:\w+s|people) (?:{MENTIONED} )?(?:in|at) {THE_TEXT}{NO_MORE}",
        rf"^(?:what|which) (?:[\w-]+ ){{0,2}}?(?:\w+s|people) (?:that )?(?=are|were|get|appear"
        rf"|occur){MENTIONED}{NO_MORE}",
        r"列出|列举|列舉|(?:すべて|全て).{0,12}(?:挙げ|列挙|リスト)|(?:모든|모두).{0,20}(?:나열|목록)|перечисли",
        r"\b(?:list[ae]z?|[eé]num[eèé]r\w+|nenne|elenca|wymień|noem)\b.{0,12}\b(?:tou[st]|tod[oa]s|alle|tutt[ie]"
        r"|wszyst)",
    ),
}
_PLANS = {plan: re.compile("|".join(patterns), re.IGNORECASE) for plan, patterns in _PATTERNS.items()}
_IS_A_QUESTION = re.compile(rf"^(?!was ){_ASKS}|\b{_QUESTION_WORD}", re.IGNORECASE)  # "Was" is also German.
_MAY_BE_WIDE = re.compile(
    rf"\b(?:all the|all of|every\w*|whole|entire|overall|throughout|in total|mentioned|nutshell|in short|big picture"
    rf"|(?:this|these) (?:\w+ )?(?:{TEXT_WORD}|{RECORD_WORD})|how many (?:of|\w* ?{RECORD_WORD})|here)\b"
    rf"|\bthis(?:[,.?!]|$)",
    re.IGNORECASE,
)
# "This book", "in the text", "all the ..." and the like, in the languages that most texts are in.
_POINTS_AT_THE_TEXT = re.compile(
    rf"\b(?:(?:this|these|the whole|the entire|throughout the) (?:{TEXT_WORD}|{RECORD_WORD})|(?:on|of|read"
    rf"|in) (?:this|here)"
    r"(?:[,.?!]|$)|(?:le|du|ce|el|del|este|[dn]?o|il|nel|im|de[mnrs]|diese\w|deze|het) (?:te[xks]+t|do[ck]ument"
    r"|li[bv]r[eo]"
    r"|buch|boek|rapport|informe|bericht|relat[oó]rio|roman)|tou(?:s|tes) les|tod[oa]s l?[oa]s|tutt[ie] (?:i|gli|le)\b"
    r"|текст|документ|книг|всех\b)|全文|全书|文中|本文|书中|[这這整][篇本份]|文档|所有的|この(?:文|本|記事|資料)"
    r"|이 (?:글|문서|책)",
    re.IGNORECASE,
)
_HOW_MANY = re.compile(
    r"\b(?:how many|combien|cu[aá]nt[oa]s|quant[aoie]s?|wie ?viele?|hoeveel|сколько|ile|kaç)\b|多少|[几幾]"
    r"|何[件個人回]|いくつ|몇",
    re.IGNORECASE,
)
_THE_CONVERSATION = re.compile(
    r"\b(?:your (?:\w+ )?(?:answer|reply|response|summary|list)|(?:our|this) (?:chat|conversation)|you (?:just )?"
    r"(?:said|wrote|listed|mentioned)|(?:summari[sz]e|list|count) (?:that|them|those)\W*$)",
    re.IGNORECASE,
)


def request_in(message: str) -> str:
    """On one line, and short enough for any pattern to be quick."""
    half = _LONGEST_REQUEST // 2
    ends = message if len(message) <= _LONGEST_REQUEST else f"{message[:half]} {message[-half:]}"
    return " ".join(ends.replace("’", "'").split())


def plan_by_wording(request: str) -> str | None:
    """The plan that `request` plainly asks for, as "list" for "Name every ship"."""
    return next((plan for plan, pattern in _PLANS.items() if pattern.search(request)), None)


def is_plainly_local(request: str) -> bool:
    """An English question with no word that could stretch it over the whole text, as "Who is the captain?"."""
    return bool(_IS_A_QUESTION.search(request)) and not _MAY_BE_WIDE.search(request)


def is_about_the_conversation(request: str) -> bool:
    """As "Summarise your last answer", which needs none of the text."""
    return bool(_THE_CONVERSATION.search(request))


def points_at_the_text(request: str) -> bool:
    return bool(_POINTS_AT_THE_TEXT.search(request))


def asks_how_many(request: str) -> bool:
    return bool(_HOW_MANY.search(request))
