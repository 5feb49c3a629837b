from latpred.lookup import Watched

Corrections = dict
corrections = Watched("calibrations", dict)
