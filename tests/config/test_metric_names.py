import pytest

from pipetrain import load_config
from pipetrain.utils.errors import RefusedError


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("[f1,perplexty]", "no metric 'perplexty'. Did you mean 'perplexity'"),
        ("[roc_auc]", "Did you mean 'auroc'"),
        ("{loss: mse}", "eval_loss is recorded already"),
        ("{a: {task: binary}}", "log.metrics.a._target_: it is missing"),
    ],
)
def test_a_wrong_name_is_refused_as_the_config_loads(given, cause):
    with pytest.raises(RefusedError, match=cause):
        load_config([f"log.metrics={given}"])


def test_a_mapping_of_metrics_replaces_a_list_and_a_list_a_mapping(tmp_path):
    for written, given, expected in [("[f1]", "{a: mcc}", {"a": "mcc"}), ("{a: mcc}", "[f1]", ["f1"])]:
        (tmp_path / "recipe.yaml").write_text(f"log: {{metrics: {written}}}")
        assert load_config([f"recipe={tmp_path}/recipe.yaml", f"log.metrics={given}"]).log.metrics == expected
