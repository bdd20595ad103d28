import finetune


def test_the_example_learns_and_can_start_from_its_own_model(tmp_path):
    options = ["--length", "32", "--steps"]
    before, after = finetune.main([str(tmp_path / "first"), *options, "8"])
    assert after < before - 0.5
    again = [str(tmp_path / "second"), "--model", str(tmp_path / "first"), *options, "1"]
    assert finetune.main(again)[0] == after
