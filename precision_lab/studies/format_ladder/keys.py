from precision_lab.studies.keys import ModelOnTextConfig, PlannedConfig


class Config(ModelOnTextConfig, PlannedConfig):
    pass
