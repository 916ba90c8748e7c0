from tensorkeep.storage.verified import is_intact as is_intact
