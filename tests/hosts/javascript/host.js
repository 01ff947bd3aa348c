// Two actors written with Dapr's JavaScript SDK. One holds a streaming subscription, and one uses the router app.
const { randomUUID } = require("node:crypto");
const { appendFileSync } = require("node:fs");
const { AbstractActor, CommunicationProtocolEnum, DaprClient, DaprServer } = require("@dapr/dapr");
const express = require("express");

const HOST = `javascript-${randomUUID().slice(0, 8)}`;
const ROUTER = `http://127.0.0.1:${process.env.DAPR_HTTP_PORT}/v1.0/invoke/keepalive-router/method`;
const subscriptions = new Map();
// Only the gRPC client has streaming subscriptions.
const client = new DaprClient({
  daprHost: "127.0.0.1",
  daprPort: process.env.DAPR_GRPC_PORT,
  communicationProtocol: CommunicationProtocolEnum.GRPC,
});

class WorkerActor extends AbstractActor {
  running = false;
  healed = false;

  async onActivate() {
    const [found, record] = await this.getStateManager().tryGetState("keepalive");
    this.running = found && record.status === "running";
    await this.#heal();
  }

  async onDeactivate() {
    await this.#unsubscribe();
  }

  async Start() {
    await this.#save("running");
    await this.#subscribe();
    return this.#reply();
  }

  async Stop() {
    await this.#save("stopped");
    await this.#unsubscribe();
    return this.#reply();
  }

  async Touch() {
    await this.#heal();
    const reply = this.#reply();
    this.healed = false;
    return reply;
  }

  #reply() {
    const listening = subscriptions.has(this.getActorId().getId());
    return { host: HOST, healed: this.healed, listening, running: this.running };
  }

  async #save(status) {
    await this.getStateManager().setState("keepalive", { status });
    await this.getStateManager().saveState();
    this.running = status === "running";
  }

  async #heal() {
    if (this.running && !subscriptions.has(this.getActorId().getId())) {
      await this.#subscribe();
      this.healed = true;
    }
  }

  async #subscribe() {
    const id = this.getActorId().getId();
    if (subscriptions.has(id)) return;
    const subscription = { messageCount: 0 };
    subscription.stream = await client.pubsub.subscribeStream("pubsub", `to-${id}`, async () => {
      subscription.messageCount += 1;
    });
    subscriptions.set(id, subscription);
    // The SDK does not reopen a stream that fails.
    subscription.stream.closed.catch(() => subscriptions.delete(id));
  }

  async #unsubscribe() {
    const id = this.getActorId().getId();
    await subscriptions.get(id)?.stream.close();
    subscriptions.delete(id);
  }
}

class Device extends AbstractActor {
  async Subscribe() {
    const id = this.getActorId().getId();
    const topics = [{ pubsub: "pubsub", name: "commands", match: { subject: id } }];
    const body = JSON.stringify({ method: "OnCommand", topics });
    const reply = await fetch(`${ROUTER}/subscriptions/Device/${encodeURIComponent(id)}`, { method: "PUT", body });
    if (!reply.ok) throw new Error(await reply.text());
  }

  async OnCommand(event) {
    executeCommand(this.getActorId().getId(), event.data);
  }
}

function executeCommand(deviceId, command) {
  appendFileSync(process.env.HANDLED_LOG, `${JSON.stringify([deviceId, command, 0])}\n`);
  if (command === "poison") throw new Error("this command is poison");
}

async function main() {
  const app = express();
  app.get("/subscriptions", (_, response) => {
    response.json(Object.fromEntries(subscriptions.entries().map(([id, { messageCount }]) => [id, messageCount])));
  });
  // The SDK ignores its serverHost option when it binds, and would listen on every interface.
  const listen = app.listen.bind(app);
  app.listen = (port) => listen(port, "127.0.0.1");

  const server = new DaprServer({
    serverHttp: app,
    serverPort: process.env.APP_PORT,
    clientOptions: { daprHost: "127.0.0.1", daprPort: process.env.DAPR_HTTP_PORT },
  });
  await server.actor.init();
  await server.actor.registerActor(WorkerActor);
  await server.actor.registerActor(Device);
  await server.start();
}

main();
