from tensorkeep.state.report import Report as Report
