#!/usr/bin/env bash
# A server and two sites, each in a network namespace of its own. Site b's cable is pulled in mid-round, and put back.
# It needs ip and unshare, and the demo model in the cache. Nothing outside its own namespaces is touched.
set -euo pipefail
[ "${1:-}" = inside ] || exec unshare --map-root-user --net --mount "$0" inside

mount -t tmpfs none /run
cd "$(mktemp -d)"
export HF_HUB_OFFLINE=1 FLIP_STATE_DIR=$PWD/state no_proxy='*'
trap 'kill $(jobs -p) 2> /dev/null; wait' EXIT
flip=(python -m flip)

ip link add switch up type bridge
address=1
for machine in server a b; do
  ip netns add $machine
  ip link add to-$machine up master switch type veth peer name eth0 netns $machine
  ip -n $machine address add 10.0.0.$((address++))/24 dev eth0
  ip -n $machine link set eth0 up
done

"${flip[@]}" deploy init fed --host 10.0.0.1 --port 8443 --clients a,b > /dev/null
ip netns exec server "${flip[@]}" server fed/server 2> server.log &
site=(--task demo --max-examples 2000 --max-epsilon 5)
ip netns exec a "${flip[@]}" client fed/a "${site[@]}" --shard 1/2 2> a.log &
ip netns exec b "${flip[@]}" client fed/b "${site[@]}" --shard 2/2 2> b.log &
until grep -q Connected a.log && grep -q Connected b.log; do sleep 1; done
for machine in server a b; do
  echo "Listening on $machine: $(ip netns exec $machine ss -Hltun | awk '{print $5}')"
done

ip netns exec server "${flip[@]}" submit fed/server --epsilon 3 --rounds 2 --batch-size 50 --quorum 1 --pause --out run &
submit=$!
until grep -q "round 1 of 2" b.log; do sleep 0.1; done
ip link set to-b down
cut=$SECONDS
wait $submit
echo "Round 1 ended $((SECONDS - cut)) seconds after site b was cut off."

ip link set to-b up
ip netns exec server "${flip[@]}" resume run --quorum 2
"${flip[@]}" budget fed/b
cat b.log
