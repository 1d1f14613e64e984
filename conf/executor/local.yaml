name: local
address: null
