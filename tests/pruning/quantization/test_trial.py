from hf_ladder import quantize_ladder
from hf_ladder.pruning.allocation.sensitivity import estimate_damage
from hf_ladder.pruning.quantization import rung
from tests.support.quantizing import wide_model
from tests.support.tiny import make_rows, prune


def test_no_token_adds_more_to_a_trials_damage_than_a_real_kl_could(monkeypatch):
    def exaggerated(state, rows, error, is_noise):
        found = estimate_damage(state, rows, lambda target: 1e8 * error(target), is_noise)
        damages.extend(found[1].values())
        return found

    damages = []
    monkeypatch.setattr(rung, "estimate_damage", exaggerated)
    model = prune(wide_model(), sparsities=0.5, allocation="uniform", backend="magnitude")
    quantize_ladder(model, 3, make_rows(), dense_model=False)
    assert 5 < max(damages) <= 10
