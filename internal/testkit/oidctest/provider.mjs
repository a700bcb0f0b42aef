// Runs the npm package oidc-provider with a form that takes any name.
// A name is NAME[:GROUP...], and some names get a spoilt ID token.
import { createPrivateKey, generateKeyPairSync, randomUUID, sign } from 'node:crypto';
import { readFileSync } from 'node:fs';
import http from 'node:http';
import https from 'node:https';
import { text } from 'node:stream/consumers';

const options = JSON.parse(process.argv[2]);
const { default: Provider } = await import(options.module);
// The key goes through PEM, since Node 20 can deadlock when it exports one that it has just made as a JWK.
const pem = { type: 'pkcs8', format: 'pem' };
const newKey = () => createPrivateKey(generateKeyPairSync('rsa', { modulusLength: 2048, privateKeyEncoding: pem }).privateKey);
const key = newKey();

const provider = new Provider(options.issuer, {
  clients: [{ client_id: options.clientID, client_secret: options.clientSecret, redirect_uris: [options.redirect] }],
  jwks: { keys: [{ ...key.export({ format: 'jwk' }), kid: randomUUID() }] },
  cookies: { keys: [randomUUID()] },
  claims: { email: ['email', 'email_verified'], profile: ['name'], groups: ['groups'] },
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  findAccount(_, sub) {
    const [name, ...groups] = sub.split(':');
    return { accountId: sub, claims: () => ({ sub, email: `${name}@example.com`, email_verified: name !== 'unverified', groups }) };
  },
});

const spoilt = { 'wrong-issuer': { iss: 'https://other.example' }, 'wrong-audience': { aud: 'other' }, expired: { exp: 1 }, 'wrong-key': {} };

provider.use(async (ctx, next) => {
  await next();
  if (!ctx.body?.id_token) return;
  const [header, payload] = ctx.body.id_token.split('.');
  const claims = JSON.parse(Buffer.from(payload, 'base64url'));
  const [name] = claims.sub.split(':');
  if (!Object.hasOwn(spoilt, name)) return;
  const signed = `${header}.${Buffer.from(JSON.stringify({ ...claims, ...spoilt[name] })).toString('base64url')}`;
  ctx.body.id_token = `${signed}.${sign('sha256', Buffer.from(signed), name === 'wrong-key' ? newKey() : key).toString('base64url')}`;
});

async function interact(req, res) {
  const { params } = await provider.interactionDetails(req, res);
  if (req.method === 'GET') {
    res.setHeader('Content-Type', 'text/html');
    return res.end('<!doctype html><title>Provider</title><form method="post"><input name="login" autofocus></form>');
  }
  const accountId = new URLSearchParams(await text(req)).get('login');
  if (accountId === 'cancel') return provider.interactionFinished(req, res, { error: 'access_denied', error_description: 'the person said no' });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  return provider.interactionFinished(req, res, { login: { accountId }, consent: { grantId: await grant.save() } });
}

const rest = provider.callback();
const handle = (req, res) => (req.url.startsWith('/interaction/') ? interact(req, res) : rest(req, res));
const server = options.certFile
  ? https.createServer({ cert: readFileSync(options.certFile), key: readFileSync(options.keyFile) }, handle)
  : http.createServer(handle);
const { hostname, port } = new URL(options.issuer);
server.listen(port, hostname, () => console.log('listening'));
