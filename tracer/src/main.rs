fn main() -> std::process::ExitCode {
    gputrace::cli::main()
}
