import pytest

from fastdet.errors import FastdetError
from fastdet.yaml_files import MAX_YAML_BYTES, load_yaml

ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_data(tmp_path, encoding):
    file = tmp_path / "a.yaml"
    file.write_text("layer: &layer [3, no]\r\n\r\né: [*layer, {layer: 1}]\r\n", encoding)
    assert load_yaml(file) == {"layer": [3, False], "é": [[3, False], {"layer": 1}]}
    assert load_yaml(file, as_text=True)["layer"] == ["3", "no"]


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param("a: !!python/object/apply:list [[1]]", "is not plain data", id="object"),
        pytest.param("a: 1\nb: [", "line 2", id="syntax"),
        pytest.param("a: {0: x, 0: y}", "the key '0' appears twice", id="repeated key"),
        pytest.param("a: &a [*a]", "contains itself", id="cycle"),
        pytest.param(ALIAS_TOWER, "100,000 values", id="aliases"),
        pytest.param("[" * 500, "32 levels", id="depth"),
        pytest.param("#" * (MAX_YAML_BYTES + 1), "larger than the limit", id="size"),
    ],
)
def test_refusals_name_the_file_and_cause(tmp_path, content, cause, as_text):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(FastdetError, match=rf"a\.yaml: .*{cause}"):
        load_yaml(tmp_path / "a.yaml", as_text=as_text)


@pytest.mark.parametrize("value", ["!!bool maybe", "!!int x", "!!timestamp x", "2024-13-45", "!!float ''"])
def test_values_that_do_not_fit_their_type(tmp_path, value):
    (tmp_path / "a.yaml").write_text(f"a: {value}")
    with pytest.raises(FastdetError, match="not usable YAML"):
        load_yaml(tmp_path / "a.yaml")


def test_a_missing_file(tmp_path):
    with pytest.raises(FastdetError, match="No such file"):
        load_yaml(tmp_path / "a.yaml")
