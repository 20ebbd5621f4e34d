def test_loads_of_format_1_open(model_folder, plan, repository):
    stored = repository / "fixtures/formats/loads-v1.json"
    imbalance = plan(model_folder(), "--ep", 2, "--loads", stored)["imbalance"]
    assert imbalance["before"] > 1.9
    assert imbalance["after"] < 1.01
