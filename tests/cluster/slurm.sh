#!/bin/bash
# Runs a command under a Slurm of two hosts, which are both this machine. It asks for no password, so start this
# script in network and mount namespaces of its own. It keeps its files in the current folder.
set -euo pipefail
printf '127.0.0.1 localhost %s\n10.9.9.1 node01 node02\n' "$(hostname)" > hosts
mount --bind hosts /etc/hosts
export SLURM_CONF=$PWD/slurm.conf
cat > "$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
MpiDefault=none
StateSaveLocation=$PWD/state
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdSpoolDir=$PWD/spool-%n
SlurmdPidFile=$PWD/slurmd-%n.pid
SlurmdParameters=config_overrides
NodeName=node[01-02] Port=[17001-17002] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
END
mkdir -p state spool-node01 spool-node02
trap 'kill $(jobs -p)' EXIT
slurmctld -D > slurmctld.log 2>&1 &
for node in node01 node02; do
    slurmd -D -N $node > slurmd-$node.log 2>&1 &
done
until [ "$(sinfo --noheader --states=idle --format=%D 2>/dev/null)" = 2 ]; do
    if ((SECONDS > 30)); then cat ./*.log; exit 1; fi
    sleep 0.2
done
"$@"
