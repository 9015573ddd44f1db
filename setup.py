from setuptools import find_packages, setup

# The metadata is in pyproject.toml. The top-level conf/ ships inside the package.
setup(
    packages=[*find_packages(include=["nemo_like", "nemo_like.*"]), "nemo_like.conf"],
    package_dir={"nemo_like.conf": "conf"},
    package_data={
        "nemo_like": [
            "py.typed",
            "export/*.opus",
            "replay/*.jsonl",
            "replay/audio/*.opus",
            "text/carriers/*.txt",
            "training/*.css",
            "viewer/static/*",
        ],
        "nemo_like.conf": ["**/*.yaml"],
    },
    include_package_data=False,
)
