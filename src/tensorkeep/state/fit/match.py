from tensorkeep.state.match import Trees as Trees
