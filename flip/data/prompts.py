"""For each built-in task, a template for the prompt head and the word that each class would put in its mask.

The GLUE prompts follow the manual ones of Gao, Fisch and Chen (2021). The words are in the order of the task's classes.
"""

_SENTIMENT = "{text} It was {mask}.", ("terrible", "great")
_INFERENCE = "{text}? {mask}, {pair}"
_PARAPHRASE = "{text} {mask}, {pair}"

PROMPTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "demo": _SENTIMENT,
    "sst2": _SENTIMENT,
    "cola": ("{text} This is {mask}.", ("incorrect", "correct")),
    "mrpc": (_PARAPHRASE, ("No", "Yes")),
    "qqp": (_PARAPHRASE, ("No", "Yes")),
    "stsb": (_PARAPHRASE, ()),  # a score has no classes
    "mnli": (_INFERENCE, ("Yes", "Maybe", "No")),
    "qnli": (_PARAPHRASE, ("Yes", "No")),  # the text is a question, and has its own mark
    "rte": (_INFERENCE, ("Yes", "No")),
    "wnli": (_INFERENCE, ("No", "Yes")),
}
