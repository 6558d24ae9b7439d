//! Prints the folder of the simulated driver, for `harness/with-sim-cuda`.

fn main() {
    println!("{}", ferrolane_sim_cuda::library_dir().display());
}
