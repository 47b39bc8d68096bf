from bench import report


def test_each_target_takes_the_figure_of_its_own_model():
    def figures(rate, share):
        return {"cogmill": {"start (s)": 9, "one stream, context 128-384 (tokens/s)": rate, report.BANDWIDTH: share}}

    results = {"7b-gptq": figures(400, 0.5), "7b-awq": figures(380, 0.4), "7b-fp8": figures(300, 0.7)}
    results |= {"8b-awq": figures(1, 1), "30b-a3b-gptq": figures(260, 0.2)}
    found = [(name.partition(":")[0], figure, least) for name, figure, least in report.targets(results)]
    assert found == [("7b-awq", 0.95, 0.97), ("7b-fp8", 0.7, 0.65), ("30b-a3b-gptq", 260, 250)]
