from tensorkeep.engine.write.lossy import check as check
