"""What the values of `model.task` have in common."""

# These share transformers' sequence classifier, whose `problem_type` chooses the loss.
PROBLEM_TYPES = {
    "text_classification": "single_label_classification",
    "regression": "regression",
    "multi_label": "multi_label_classification",
}
OF_WHOLE_TEXTS = tuple(PROBLEM_TYPES)
CLASSIFIERS = (*OF_WHOLE_TEXTS, "token_classification", "image_classification")  # the data decides their heads' size
