name: ray
address: null # Of a running cluster: auto, or HOST:PORT. null: start Ray on this machine.
