//! An echo server and its clients on tokio. Requests are futures, so a task that waits for one
//! holds no thread.

use ferrolane::{Context, Endpoint, ErrorKind, Listener, Match, MemoryType, Worker};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const QUESTION: u64 = 1;
const ANSWER: u64 = 2;
const MAX_LEN: usize = 4 << 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let context = Context::new()?;
    let worker = context.worker()?;
    let listener = worker.listen("127.0.0.1:0")?;
    let clients = [5, 50_000, MAX_LEN]
        .map(|len| tokio::spawn(ask(context.clone(), listener.address().to_owned(), len)));
    tokio::spawn(serve(context, worker, listener));
    for client in clients {
        client.await??;
    }
    Ok(())
}

async fn serve(context: Context, worker: Worker, listener: Listener) {
    while let Ok(endpoint) = listener.accept().await {
        let session = echo(context.clone(), worker.clone(), endpoint);
        tokio::spawn(async {
            if let Err(error) = session.await {
                eprintln!("a client was lost: {error}");
            }
        });
    }
}

async fn echo(context: Context, worker: Worker, endpoint: Endpoint) -> Result {
    let buffer = context.alloc(MemoryType::Host, MAX_LEN)?; // or MemoryType::Cuda
    loop {
        // A receive that names its peer ends when that peer leaves or dies.
        match worker.recv(Match::tag(QUESTION).source(&endpoint), &buffer)?.await {
            Ok(question) => endpoint.send(ANSWER, buffer.slice(0, question.len))?.await?,
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

async fn ask(context: Context, address: String, len: usize) -> Result {
    let worker = context.worker()?;
    // Connecting blocks for a few round trips.
    let dialer = worker.clone();
    let endpoint = tokio::task::spawn_blocking(move || dialer.dial(&address)).await??;

    let (question, answer) = (context.adopt(vec![b'?'; len]), context.adopt(vec![0; len]));
    let received = worker.recv(Match::tag(ANSWER).source(&endpoint), &answer)?;
    endpoint.send(QUESTION, &question)?.await?;
    let received = received.await?;
    assert!(answer.to_vec()? == question.to_vec()?);
    println!("{} echoed {} bytes", received.peer, received.len);
    Ok(endpoint.close().await?)
}

#[test]
fn every_client_gets_its_echo() -> Result {
    main()
}
