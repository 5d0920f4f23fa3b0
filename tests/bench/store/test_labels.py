from packaging.version import Version

from lossscale_bench.store import labels
from tests.support.run_factory import make_typical_times


def test_default_label_names_keras_only_where_tensorflow_is_the_same():
    runs = []
    for tensorflow, keras in (("2.21.0", "3.8.0"), ("2.22.1", "3.9.0"), ("2.22.1", "3.16.0")):
        runs.append(make_typical_times(tensorflow=tensorflow))
        runs[-1].software.keras = keras
    labels.assign_default_labels(runs)
    titles = [run.title for run in runs]
    assert titles == ["2.21.0", "2.22.1+keras.3.9.0", "2.22.1+keras.3.16.0"]
    assert sorted(titles, key=Version) == titles
