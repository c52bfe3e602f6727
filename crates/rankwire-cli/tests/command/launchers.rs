//! Joining under launchers other than `rankwire run`.

use std::process::{Child, Command, Stdio};

use crate::{RANKWIRE, cells, rankwire, succeeds};

const PROGRAM: &str = "bench all-reduce --sizes 8 --interface own --batches 1 --json";

/// Starts three processes, whose numbers go in the variable `index`.
fn start(index: &str, variables: &str) -> Vec<Child> {
    let spawn = |process: usize| {
        let mut command = rankwire(PROGRAM);
        command.envs(variables.split(' ').map(|pair| pair.split_once('=').unwrap()));
        command.env(index, process.to_string()).stdout(Stdio::piped()).spawn().unwrap()
    };
    (0..3).map(spawn).collect()
}

#[test]
fn simultaneous_jobs_with_the_variables_of_srun_and_torchrun_stay_apart() {
    let id = std::process::id();
    let srun = |step| format!("SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID={id} SLURM_STEP_ID={step}");
    let torchrun =
        format!("WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 MASTER_PORT=1 TORCHELASTIC_RUN_ID={id}");
    let jobs = [
        start("SLURM_PROCID", &srun(0)),
        start("SLURM_PROCID", &srun(1)),
        start("RANK", &torchrun),
    ];
    for job in jobs {
        let mut outputs = job.into_iter().map(|process| process.wait_with_output().unwrap());
        assert_eq!(cells(outputs.next().unwrap())[0]["ranks"], 3);
        outputs.for_each(|output| assert_eq!(succeeds(output), ""));
    }
}

#[test]
#[ignore = "needs the MPIs that scripts/test installs"]
fn ranks_join_under_open_mpi_and_mpich() {
    for mpi in ["openmpi-5", "mpich-5"] {
        let mpiexec =
            format!("{}/../../.cache/peers/{mpi}/bin/mpiexec", env!("CARGO_MANIFEST_DIR"));
        let mut command = Command::new(mpiexec);
        command.args(["-n", "3", RANKWIRE]).args(PROGRAM.split(' '));
        command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        command.env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe");
        assert_eq!(cells(command.output().unwrap())[0]["ranks"], 3, "{mpi}");
    }
}
