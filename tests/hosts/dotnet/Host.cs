// Two actors written with Dapr's .NET actor libraries. Device gets real messages from the router app. The libraries
// have no subscriptions, so WorkerActor simulates one with a task: it is lost with the process, and can end while its
// actor is active, but it delivers no messages.
using System.Collections.Concurrent;
using System.Text.Json;
using Dapr.Actors;
using Dapr.Actors.Runtime;

var builder = WebApplication.CreateBuilder();
builder.Logging.SetMinimumLevel(LogLevel.Warning);
builder.Services.AddActors(options =>
{
    options.Actors.RegisterActor<WorkerActor>();
    options.Actors.RegisterActor<Device>();
});
var app = builder.Build();
app.MapActorsHandlers();
app.MapGet("/subscriptions", () => Subscriptions.Open.Keys.ToDictionary(id => id, _ => 0));
app.MapPost("/end-subscriptions", () => Subscriptions.Open.Keys.ToList().ForEach(Subscriptions.End));
app.Run($"http://127.0.0.1:{Environment.GetEnvironmentVariable("APP_PORT")}");

static class Subscriptions
{
    public static readonly ConcurrentDictionary<string, TaskCompletionSource> Open = new();

    public static Task Begin(string id) => Open.GetOrAdd(id, _ => new()).Task;

    public static void End(string id)
    {
        if (Open.TryRemove(id, out var subscription)) subscription.SetResult();
    }
}

public record Saved(string Status);
public record TouchReply(string Host, bool Healed, bool Listening, bool Running);

public interface IWorkerActor : IActor
{
    Task<TouchReply> Start();
    Task<TouchReply> Stop();
    Task<TouchReply> Touch();
}

public class WorkerActor(ActorHost host) : Actor(host), IWorkerActor
{
    private static readonly string HostName = $"dotnet-{Guid.NewGuid():N}";
    private bool running, healed;
    private Task? reading; // It completes when the subscription ends.

    private bool Listening => reading is { IsCompleted: false };

    protected override async Task OnActivateAsync()
    {
        var saved = await StateManager.TryGetStateAsync<Saved>("keepalive");
        running = saved.HasValue && saved.Value.Status == "running";
        Heal();
    }

    public Task<TouchReply> Touch()
    {
        Heal();
        var reply = new TouchReply(HostName, healed, Listening, running);
        healed = false;
        return Task.FromResult(reply);
    }

    private void Heal()
    {
        if (running && !Listening)
        {
            reading = Subscribe();
            healed = true;
        }
    }

    protected override Task OnDeactivateAsync()
    {
        Subscriptions.End(Id.GetId());
        return Task.CompletedTask;
    }

    public async Task<TouchReply> Start()
    {
        await Save("running");
        reading = Subscribe();
        return new TouchReply(HostName, healed, Listening, running);
    }

    public async Task<TouchReply> Stop()
    {
        await Save("stopped");
        Subscriptions.End(Id.GetId());
        return new TouchReply(HostName, healed, Listening, running);
    }

    private Task Subscribe() => Subscriptions.Begin(Id.GetId());

    private async Task Save(string status)
    {
        await StateManager.SetStateAsync("keepalive", new Saved(status));
        await StateManager.SaveStateAsync();
        running = status == "running";
    }
}

public interface IDevice : IActor
{
    Task Subscribe();
    Task OnCommand(JsonElement cloudEvent);
}

public class Device(ActorHost host) : Actor(host), IDevice
{
    private static readonly HttpClient Http = new();
    private static readonly Uri Sidecar = new($"http://127.0.0.1:{Environment.GetEnvironmentVariable("DAPR_HTTP_PORT")}");
    private static readonly Uri Router = new(Sidecar, "/v1.0/invoke/keepalive-router/method");

    public async Task Subscribe()
    {
        var topics = new[] { new { pubsub = "pubsub", name = "commands", match = new { subject = Id.GetId() } } };
        var url = $"{Router}/subscriptions/Device/{Uri.EscapeDataString(Id.GetId())}";
        using var reply = await Http.PutAsJsonAsync(url, new { method = "OnCommand", topics });
        reply.EnsureSuccessStatusCode();
    }

    public Task OnCommand(JsonElement cloudEvent) =>
        ExecuteCommand(Id.GetId(), cloudEvent.GetProperty("data").GetString());

    private static Task ExecuteCommand(string deviceId, string? command)
    {
        var line = JsonSerializer.Serialize(new object?[] { deviceId, command, 0 });
        lock (Http) File.AppendAllLines(Environment.GetEnvironmentVariable("HANDLED_LOG")!, [line]);
        return command == "poison" ? throw new ArgumentException("this command is poison") : Task.CompletedTask;
    }
}
