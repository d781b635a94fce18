//! Waits for the operating system signals that request a process shutdown.

use futures::future::{self, FutureExt};

/// Resolves on Ctrl-C or, on Unix, SIGTERM. Once the future has been polled, neither signal
/// terminates the process.
pub async fn shutdown_signal() {
    let interrupt = tokio::signal::ctrl_c().boxed();
    #[cfg(unix)]
    let terminate = async {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::terminate())?.recv().await;
        Ok(())
    };
    #[cfg(not(unix))]
    let terminate = future::pending();
    if let Err(error) = future::select_ok([interrupt, terminate.boxed()]).await {
        tracing::error!(%error, "cannot listen for signals");
        future::pending::<()>().await;
    }
}
