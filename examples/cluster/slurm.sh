#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=6
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
#   sbatch examples/cluster/slurm.sh model.pretrained=openai/whisper-small data.train=train.jsonl out=run
#
# Five minutes before the time limit, SLURM warns this script, which has the ranks save and stop. The job then
# goes back into the queue, and its next start continues the run.

seconds_to_save=240
# A job that is too short to get anywhere would otherwise come back for ever.
max_restarts=100

deadline='' is_ended=''
trap 'deadline=$((SECONDS + seconds_to_save)); kill -USR1 "$ranks"' USR1
# SLURM itself requeues a job that it pre-empts, and one that is cancelled must stay so.
trap 'is_ended=yes' TERM

# In the background, since bash would hold the traps back until it had finished.
srun --kill-on-bad-exit=1 --wait=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" nemo-like train trainer=ddp "$@" &
ranks=$!
while kill -0 "$ranks" 2>/dev/null; do
    # The last checkpoint is still whole, and at the time limit it is too late to requeue.
    if [ -n "$deadline" ] && [ "$SECONDS" -ge "$deadline" ]; then kill "$ranks"; fi
    sleep 1
done
wait "$ranks"
code=$?

# After the warning any failure counts, since srun reports the worst end of any rank. 138 is 128 and the
# number of USR1, which `scancel --signal=USR1` sends straight to the ranks.
if [ "$code" -eq 138 ] || { [ -n "$deadline" ] && [ "$code" -ne 0 ]; }; then
    if [ -z "$is_ended" ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "$max_restarts" ]; then
        # One job of an array has the id of the whole array.
        array_job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
        scontrol requeue "${array_job:-$SLURM_JOB_ID}"
    fi
fi
exit "$code"
