"""Fine-tunes from a Hydra config of your own, then scores a list of terms.

python examples/hydra_script/finetune.py train.trainer.max_epochs=2
"""

import hydra
from omegaconf import DictConfig

import nemo_like


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    nemo_like.train(config.train)
    terms = nemo_like.evaluate(config.train.out, config.train.data.test, terms=config.terms)["terms"]
    print(f"Missed {terms['num_missed']} of {terms['num_occurrences']} terms.")


if __name__ == "__main__":
    main()
