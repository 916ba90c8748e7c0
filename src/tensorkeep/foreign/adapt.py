from tensorkeep.state.fit.adapt import adapt as adapt
