import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from zsdugp import Settings, SettingsError
from zsdugp.config.methods import METHODS


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("settings") / "settings.yaml"

    def load(content):
        path.write_bytes(content)
        return Settings.from_yaml(path)

    return load


@given(method=st.sampled_from(list(METHODS)), seed=st.integers(0, 2**32 - 1), weight=st.floats(1e-9, 1e9))
def test_settings_round_trip_through_yaml(load, method, seed, weight):
    settings = Settings(method=method, seed=seed, paper_lambda=weight)
    assert load(yaml.safe_dump(settings.model_dump()).encode()) == settings


@given(text=st.text("sed: -[]{}&*!?#\"'\n\t01x.", max_size=24))
def test_any_text_is_settings_or_a_settings_error(load, text):
    try:
        assert isinstance(load(text.encode()), Settings)
    except SettingsError as error:
        assert "settings.yaml" in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_encodings_and_line_endings_are_read(load, encoding):
    text = "# für Tests\r\npreset: fast  \r\npaper_lambda: 1e-2\r\nseed: '010'"
    assert load(text.encode(encoding)) == Settings(preset="fast", paper_lambda=0.01, seed=10)


def test_a_leading_zero_does_not_make_a_number_octal(load):
    assert load(b"seed: 010").seed == 10


def test_an_empty_file_gives_the_defaults(load):
    assert load(b"# nothing yet\n") == Settings()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"presett: fast", "did you mean 'preset'"),
        (b"method: grappa", "method cannot be 'grappa'.*'sense'"),
        (b"seed: -1", "seed cannot be"),
        (b"seed: no", "seed cannot be"),
        (b"paper_lambda: .nan", "paper_lambda cannot be"),
        (b"device: gpu", "cuda"),
        (b"seed: 1\nseed: 2", "more than once"),
        (b"preset: [&a [x, x], &b [*a, *a], [*b, *b]]", "preset cannot be a list"),
        (b"? [&a [x, x], *a]\n: fast", "a name is a list"),
        pytest.param(b"#" * 2**17, "larger than", id="oversized"),
        (b"- fast", "name: value"),
        (b"preset: [", "not valid YAML"),
    ],
)
def test_error_names_the_invalid_setting(load, content, message):
    with pytest.raises(SettingsError, match=message):
        load(content)
