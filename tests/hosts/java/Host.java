import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import io.dapr.actors.ActorId;
import io.dapr.actors.ActorMethod;
import io.dapr.actors.ActorType;
import io.dapr.actors.runtime.AbstractActor;
import io.dapr.actors.runtime.ActorRuntime;
import io.dapr.actors.runtime.ActorRuntimeContext;
import io.dapr.client.DaprClient;
import io.dapr.client.DaprClientBuilder;
import io.dapr.client.DaprPreviewClient;
import io.dapr.client.Subscription;
import io.dapr.client.SubscriptionListener;
import io.dapr.client.domain.CloudEvent;
import io.dapr.client.domain.HttpExtension;
import io.dapr.utils.TypeRef;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import reactor.core.publisher.Mono;

/** Two actors written with Dapr's Java SDK. One holds a streaming subscription, and one uses the router app. */
public class Host {
  static final String HOST = "java-" + UUID.randomUUID().toString().substring(0, 8);
  static final DaprPreviewClient DAPR = new DaprClientBuilder().buildPreviewClient();
  static final DaprClient CLIENT = new DaprClientBuilder().build();

  /** Maps each worker that holds a subscription to the number of messages that it has received. */
  static final Map<String, Integer> HANDLED_COUNTS = new ConcurrentHashMap<>();

  public record Saved(String status) {}

  public record Reply(String host, boolean healed, boolean listening, boolean running) {}

  @ActorType(name = "WorkerActor")
  public interface Worker {
    @ActorMethod(name = "Start", returns = Reply.class)
    Mono<Reply> start();

    @ActorMethod(name = "Stop", returns = Reply.class)
    Mono<Reply> stop();

    @ActorMethod(name = "Touch", returns = Reply.class)
    Mono<Reply> touch();
  }

  public static class WorkerActor extends AbstractActor implements Worker, SubscriptionListener<String> {
    private boolean running;
    private boolean healed;
    private volatile boolean listening;
    private Subscription<?> subscription;

    public WorkerActor(ActorRuntimeContext<WorkerActor> context, ActorId id) {
      super(context, id);
    }

    @Override
    protected Mono<Void> onActivate() {
      var state = getActorStateManager();
      return state.contains("keepalive")
          .filter(found -> found)
          .flatMap(found -> state.get("keepalive", Saved.class))
          .doOnNext(saved -> running = "running".equals(saved.status()))
          .then(Mono.fromRunnable(this::heal));
    }

    @Override
    protected Mono<Void> onDeactivate() {
      return Mono.fromRunnable(this::unsubscribe);
    }

    @Override
    public Mono<Reply> start() {
      return save("running").then(Mono.fromRunnable(this::subscribe)).then(Mono.fromSupplier(this::reply));
    }

    @Override
    public Mono<Reply> stop() {
      return save("stopped").then(Mono.fromRunnable(this::unsubscribe)).then(Mono.fromSupplier(this::reply));
    }

    @Override
    public Mono<Reply> touch() {
      // A stream can end while its actor is active, and then activation does not run.
      return Mono.fromRunnable(this::heal).then(Mono.fromSupplier(this::reply)).doOnNext(reply -> healed = false);
    }

    @Override
    public Mono<Status> onEvent(CloudEvent<String> event) {
      HANDLED_COUNTS.computeIfPresent(getId().toString(), (id, count) -> count + 1);
      return Mono.just(Status.SUCCESS);
    }

    @Override
    public void onError(RuntimeException error) {
      listening = false; // The SDK does not reopen a stream that fails.
    }

    private void heal() {
      if (running && !listening) {
        subscribe();
        healed = true;
      }
    }

    private Reply reply() {
      return new Reply(HOST, healed, listening, running);
    }

    private Mono<Void> save(String status) {
      return getActorStateManager().set("keepalive", new Saved(status))
          .then(Mono.defer(this::saveState))
          .doOnSuccess(done -> running = status.equals("running"));
    }

    private void subscribe() {
      if (!listening) {
        unsubscribe();
        listening = true;
        HANDLED_COUNTS.put(getId().toString(), 0);
        subscription = DAPR.subscribeToEvents("pubsub", "to-" + getId(), this, TypeRef.STRING);
      }
    }

    private void unsubscribe() {
      if (subscription != null) {
        subscription.close();
        subscription = null;
        listening = false;
        HANDLED_COUNTS.remove(getId().toString());
      }
    }
  }

  @ActorType(name = "Device")
  public interface Device {
    @ActorMethod(name = "Subscribe")
    Mono<Void> subscribe();

    @ActorMethod(name = "OnCommand")
    void onCommand(JsonNode event);
  }

  public static class DeviceActor extends AbstractActor implements Device {
    public DeviceActor(ActorRuntimeContext<DeviceActor> context, ActorId id) {
      super(context, id);
    }

    @Override
    public Mono<Void> subscribe() {
      var topic = Map.of("pubsub", "pubsub", "name", "commands", "match", Map.of("subject", getId().toString()));
      var body = Map.of("method", "OnCommand", "topics", List.of(topic));
      return CLIENT.invokeMethod("keepalive-router", "subscriptions/Device/" + getId(), body, HttpExtension.PUT);
    }

    @Override
    public void onCommand(JsonNode event) {
      executeCommand(getId().toString(), event.get("data").asText());
    }
  }

  private static void executeCommand(String deviceId, String command) {
    try {
      var line = new ObjectMapper().writeValueAsString(List.of(deviceId, command, 0));
      Files.writeString(Path.of(System.getenv("HANDLED_LOG")), line + "\n", StandardOpenOption.APPEND);
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
    if (command.equals("poison")) {
      throw new IllegalArgumentException("this command is poison");
    }
  }

  public static void main(String[] arguments) throws IOException {
    ActorRuntime.getInstance().registerActor(WorkerActor.class);
    ActorRuntime.getInstance().registerActor(DeviceActor.class);
    var server = HttpServer.create(new InetSocketAddress("127.0.0.1", Integer.parseInt(System.getenv("APP_PORT"))), 0);
    server.setExecutor(Executors.newCachedThreadPool());
    server.createContext("/", exchange -> {
      try {
        send(exchange, 200, route(exchange));
      } catch (RuntimeException error) {
        error.printStackTrace();
        send(exchange, 500, error.toString().getBytes());
      }
    });
    server.start();
  }

  /** Serves the routes that dapr-sdk-springboot would add, so that this example does not depend on Spring. */
  private static byte[] route(HttpExchange exchange) throws IOException {
    var runtime = ActorRuntime.getInstance();
    String[] path = exchange.getRequestURI().getPath().split("/");
    return switch (path[1]) {
      case "dapr" -> path[2].equals("config") ? runtime.serializeConfig() : "[]".getBytes();
      case "subscriptions" -> new ObjectMapper().writeValueAsBytes(HANDLED_COUNTS);
      case "actors" -> exchange.getRequestMethod().equals("DELETE")
          ? runtime.deactivate(path[2], path[3]).thenReturn(new byte[0]).block()
          : runtime.invoke(path[2], path[3], path[5], exchange.getRequestBody().readAllBytes())
              .defaultIfEmpty(new byte[0]).block();
      default -> new byte[0];
    };
  }

  private static void send(HttpExchange exchange, int status, byte[] body) throws IOException {
    try (exchange) {
      exchange.getResponseHeaders().set("Content-Type", "application/json");
      exchange.sendResponseHeaders(status, body.length == 0 ? -1 : body.length);
      exchange.getResponseBody().write(body);
    }
  }
}
