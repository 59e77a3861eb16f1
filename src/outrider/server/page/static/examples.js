// Prompts to start from. They range from text that is mostly copied to text that is all new.

const CODE = `\`\`\`python
def summarise(orders):
    total = sum(order.price * order.quantity for order in orders)
    largest = max(orders, key=lambda order: order.price)
    customers = {order.customer for order in orders}
    return {"total": total, "largest": largest, "customers": len(customers)}
\`\`\``;

export const CHAT_EXAMPLES = [
  {
    title: "Edit some code",
    hint: "The reply mostly copies the prompt, so it is easy to draft.",
    text: `${CODE}\nRename \`orders\` to \`sales\`. Reply with the whole code.`,
  },
  {
    title: "Write a function",
    hint: "New code repeats its own names and patterns.",
    text: "Write a Python function that merges two sorted lists.",
  },
  {
    title: "Explain something",
    hint: "New prose is hard to draft without a draft model.",
    text: "Why is the sky blue? Answer in one paragraph.",
  },
];

export const COMPLETION_EXAMPLES = [
  {
    title: "Repeat with a change",
    hint: "What follows mostly copies the prompt, so it is easy to draft.",
    text: `${CODE}\nThe same function, with \`orders\` renamed to \`sales\`:\n\`\`\`python\ndef summarise(sales):`,
  },
  {
    title: "Continue some prose",
    hint: "New prose is hard to draft without a draft model.",
    text: "The sky is blue because",
  },
];

export const isExample = (text) =>
  [...CHAT_EXAMPLES, ...COMPLETION_EXAMPLES].some((example) => example.text === text);
