"""Numbering a classifier's classes."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from pipetrain.data.context import SourceContext
from pipetrain.data.model_name import classes_in, saved_classes
from pipetrain.utils.errors import RefusedError, suggest

UNLABELLED = -1
_MARKS = ("-1", "-100")  # of a record without a label


def class_name(text: str) -> str:
    """One spelling for a label, whether a spreadsheet wrote 1, 1.0, 1,0 or 1E+00."""
    name = unicodedata.normalize("NFKC", " ".join(text.split())).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[0-9]{1,18}(\.[0-9]+|,0{1,2})?([eE][+-][0-9]{1,2})?", name):
        number = Decimal(name.replace(",", "."))
        return str(int(number)) if number == int(number) else f"{number:f}"
    return name


class Labels(NamedTuple):
    """Those of some files."""

    places: Mapping[str, str]  # where each is first met
    declared: tuple[str, ...] = ()  # the names that the files give to class numbers


def common_classes(
    context: SourceContext, parts: Sequence[Labels], notes: list[str]
) -> tuple[tuple[str, ...], list[dict[str, int]]]:
    """The classes of all the sources, and each part's numbers for its labels.

    `parts` are this source's training files, then its evaluation files if it has any.
    """
    pool: list[Sequence[Labels]] = context.pooled("classes", parts)
    declared = {part.declared for source in pool for part in source if part.declared}
    # A number may be another class in each file, so it stands for its name unless all count alike.
    by_name = len(declared) > 1 or not all(_are_numbers(part.places) for source in pool for part in source)

    def spell(part: Labels) -> dict[str, str]:
        names = {str(number): name for number, name in enumerate(part.declared if by_name else ())}
        return {label: names.get(label, label) for label in part.places}

    met: dict[str, str] = {}
    evaluated: dict[str, str] = {}
    for trained, *held in pool:
        new, earlier = {name: trained.places[label] for label, name in spell(trained).items()}, _folded(met)
        if met and _are_numbers(met) != _are_numbers(new):
            (first, there), (label, here) = next(iter(met.items())), next(iter(new.items()))
            raise RefusedError(
                f"{here}: the label is {label!r}, but that of {there} is {first!r}. Give the classes of all "
                "data.sources names, or numbers."
            )
        met |= {name: where for name, where in new.items() if name.casefold() not in earlier}
        evaluated |= {name: part.places[label] for part in held for label, name in spell(part).items()}
    own = {name: part.places[label] for part in parts for label, name in spell(part).items()}
    common = () if by_name else next(iter(declared), ())
    fixed = trained_classes(context)
    if fixed and context.only_evaluates and _folded(own) - set(_MARKS) <= _folded(fixed):  # names, even if numbers
        return fixed, [_as_trained(part, fixed) for part in parts]
    try:
        names, numbers = _number_classes(context, met, own | evaluated, common, fixed)
    except RefusedError:
        if not fixed:
            raise
        names = ()
    if fixed and [name.casefold() for name in names] != [name.casefold() for name in fixed]:
        if are_named(fixed) or len(names) != len(fixed):
            return fixed, [_as_trained(part, fixed) for part in parts]
        fixed = ()  # stand-ins give way to the names in the files
    if context.only_evaluates and not fixed and names != _counted(names):
        notes.append(f"The model does not name its classes, so they are taken to be the {describe(names)}, in order")
    return fixed or names, [{label: numbers[name] for label, name in spell(part).items()} for part in parts]


def trained_classes(context: SourceContext) -> tuple[str, ...]:
    """For `eval` and `predict`: those of the weights, if they are known. Training may replace a head, but not these."""
    if context.command == "train":
        return ()
    model, settings = context.model, context.model_settings()
    # An adapter's folder has classes of its own, which its base knows nothing of.
    own = saved_classes(model.name) if model.kind == "hf" and model.name and "id2label" not in model.config else None
    # transformers saves no names for a head of two outputs that has only their stand-ins.
    is_classifier = any("Classification" in name for name in settings.get("architectures") or ())
    count = settings.get("num_labels") or 2 * is_classifier
    return context.class_names or own or classes_in(settings) or tuple(f"LABEL_{number}" for number in range(count))


def _as_trained(part: Labels, classes: tuple[str, ...]) -> dict[str, int]:
    """Each label's number among `classes`, of which the files may have only some."""
    numbers = {name.casefold(): at for at, name in enumerate(classes)} | {name: at for at, name in enumerate(classes)}
    declared = dict(zip(_counted(part.declared), part.declared)) if are_named(classes) else {}
    if _are_numbers(classes):
        declared = {number: name for number, name in declared.items() if name in numbers}
    else:
        numbers = {label: at for at, label in enumerate(_counted(classes))} | numbers
    found = {}
    for label, where in part.places.items():
        name = declared.get(label, label)
        found[label] = numbers.get(name, numbers.get(name.casefold(), UNLABELLED))
        if found[label] == UNLABELLED and label not in _MARKS:
            raise RefusedError(
                f"{where}: the label {name!r} is none of the model's {describe(classes)}.{suggest(name, classes)} "
                "Correct it, or name the classes of a model without a checkpoint in model.config.id2label."
            )
    return found


def _number_classes(
    context: SourceContext,
    met: Mapping[str, str],
    evaluated: Mapping[str, str],
    declared: tuple[str, ...],
    fixed: tuple[str, ...],
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes' names in order, and each label's class or UNLABELLED.

    `met` and `evaluated` give the first place of each label in the training and the evaluation files. `declared` are
    the names that the files give to class numbers, and `fixed` those of `trained_classes`.
    """
    known, source = fixed or classes_in(context.model_settings()), context.source
    if context.command == "predict" and not (known or met):
        raise RefusedError(
            f"{source} has no labels, and the model does not name its classes. Name a trained classifier, or give "
            "the training files in data.path."
        )
    if context.rules.version == 1:
        names = spellings = _in_order(met, known, source)
    else:
        marks = _unlabelled(met, known, declared, context.model.config)
        labels = {label: where for label, where in met.items() if label not in marks}
        # A builder's head is never replaced, so the data may use only some of its classes.
        fits = _folded(labels) <= _folded(known) or set(labels) <= set(_counted(known))
        is_kept = context.model.kind != "hf" and fits and are_named(known)
        given = known if is_kept or "id2label" in context.model.config else ()
        names, spellings = _name_classes(labels, known, declared, given, source)
    numbers = {spelling.casefold(): number for number, spelling in enumerate(spellings)}
    numbers |= {spelling: number for number, spelling in enumerate(spellings)}  # folders may differ only in case
    for label, where in evaluated.items():
        if label.casefold() not in numbers and label not in _MARKS:
            raise RefusedError(
                f"{where}: the class {label!r} has samples to evaluate on but none to train on. Correct or remove "
                "them, or move some to the training data."
            )
    return names, {label: numbers.get(label, numbers.get(label.casefold(), UNLABELLED)) for label in (*met, *evaluated)}


def _name_classes(
    labels: Mapping[str, str], known: tuple[str, ...], declared: tuple[str, ...], given: tuple[str, ...], source: str
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Each class's name, and its label in the files. `known` are the model's names, and `given` the user's."""

    if declared and set(labels) <= set(_counted(declared)):
        names = _in_order(declared, known, source) if _folded(declared) == _folded(known) else declared
        return names, tuple(str(declared.index(name)) for name in names)
    found = _in_order(labels, known, source)
    if _folded(found) == _folded(known):
        return found, found
    if _folded(found) <= _folded(given):
        return given, given
    # Labels that skip a number were made for a longer list of classes, and those that count from 0 may be a new task.
    skips = _are_numbers(found) and int(found[-1]) - int(found[0]) >= len(found)
    if are_named(known) and set(found) <= set(_counted(known)) and (len(found) == len(known) or skips or given):
        return known, _counted(known)
    if given and (len(given) != len(found) or not _are_numbers(found)):
        stranger = next((label for label in found if label.casefold() not in _folded(given)), found[0])
        raise RefusedError(
            f"{labels[stranger]}: the label {stranger!r} is none of the {describe(given)} of model.config.id2label. "
            "Give the names that the data uses, or leave the key out."
        )
    return given or found, found


def _unlabelled(
    met: Mapping[str, str], known: tuple[str, ...], declared: tuple[str, ...], model: Mapping[str, Any]
) -> set[str]:
    """The labels that stand for no label. Data sets use -1 for that, and also for the negative class."""
    marks = {mark for mark in _MARKS if mark in met and mark not in known}
    others = [label for label in met if label not in marks]
    if "-1" not in marks or declared or not _are_numbers(others):
        return marks
    values, count = sorted(map(int, others)), model.get("num_labels") or len(model.get("id2label") or ())
    if count in (len(values), len(values) + 1):
        is_class = count > len(values)
    elif values in ([0], [0, 1]):
        raise RefusedError(
            f"{met['-1']}: the label -1 may be a class, or may mark a record that has no label. Write the classes as "
            "words and leave missing labels empty, or give the number of classes in model.config.num_labels."
        )
    else:
        is_class = values == [1] or min(values, default=-1) < 0
    return marks - {"-1"} if is_class else marks


def are_named(names: Collection[str]) -> bool:
    """Whether the classes have names, and not only transformers' stand-ins."""
    return any(not re.fullmatch(r"LABEL_[0-9]+", name) for name in names)


def _counted(names: Collection[str]) -> tuple[str, ...]:
    return tuple(map(str, range(len(names))))


def _are_numbers(labels: Collection[str]) -> bool:
    return all(re.fullmatch(r"-?[0-9]+", label) for label in labels)


def _folded(names: Collection[str]) -> set[str]:
    return {name.casefold() for name in names}


def _in_order(names: Collection[str], known: tuple[str, ...], source: str) -> tuple[str, ...]:
    """Sorted, numbers by value, unless the model already has these classes: its head must keep its meaning."""
    if len(names) < 2:
        raise RefusedError(f"{source} has only the classes {list(names)}. A classifier needs at least two.")
    places = {name.casefold(): number for number, name in enumerate(known)}
    if sorted(places) == sorted(name.casefold() for name in names):
        return tuple(sorted(names, key=lambda name: places[name.casefold()]))
    return tuple(sorted(names, key=int if _are_numbers(names) else str))


def describe(names: tuple[str, ...]) -> str:
    return f"{len(names):,} classes ({', '.join(names[:10])}{', ...' if len(names) > 10 else ''})"
