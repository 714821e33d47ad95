#!/usr/bin/env bash
# Two engines behind one address. It needs: pip install 'forerun[ray]'    ./on_ray.sh MODEL [more flags]
# On an existing cluster, add --ray-address auto.
exec forerun serve --ray-replicas 2 --model "$@"
