from precision_lab.studies.keys import CandidatesConfig, ModelOnTextConfig, PlannedConfig


class Config(CandidatesConfig, ModelOnTextConfig, PlannedConfig):
    pass
