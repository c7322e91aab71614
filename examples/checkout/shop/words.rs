//! Everything that the shop says, in English and in Chinese.

use axum::http::request::Parts;

use super::accept::prefers_chinese;
use super::ledger::{Deed, Run};

/// The teas as forms send them, which is also how they read in English.
pub const TEAS: [&str; 3] = ["Dragon Well", "Iron Goddess", "Silver Needle"];

/// A heading, and the text under it.
pub type Passage = (&'static str, &'static str);

pub struct Words {
    pub language: &'static str,
    pub shop: &'static str,
    pub welcome: Passage,
    pub no_layer: &'static str,
    pub unprotected: Passage,
    pub protected: Passage,
    pub wallet: Passage,
    pub tea: &'static str,
    pub teas: [&'static str; TEAS.len()],
    pub recipient: &'static str,
    pub usual_recipient: &'static str,
    pub bad_tea: &'static str,
    pub bad_recipient: &'static str,
    pub place_order: &'static str,
    pub withdraw: &'static str,
    pub ran: &'static str,
    pub nothing_ran: &'static str,
    pub form_is_spent: &'static str,
    pub new_form: &'static str,
    pub done: &'static str,
    pub see_runs: &'static str,
    pub back: &'static str,
    order: &'static str,
    withdrawal: &'static str,
    to: &'static str,
    to_bank: &'static str,
    pub withdrawing: Passage,
    pub wallet_busy: Passage,
    pub cooling_down: Passage,
    pub ordering: Passage,
    pub went_through: Passage,
    pub already_sent: Passage,
    pub expired: Passage,
    pub no_session: Passage,
    pub in_doubt: Passage,
    pub failed: Passage,
    pub not_found: Passage,
}

impl Words {
    pub fn for_visitor(head: &Parts) -> &'static Self {
        if prefers_chinese(head) { &CHINESE } else { &ENGLISH }
    }

    /// Each tea's value in the form, and its name for the visitor.
    pub fn tea_choices(&self) -> Vec<(&'static str, &'static str)> {
        TEAS.into_iter().zip(self.teas).collect()
    }

    pub fn title(&self, run: &Run) -> String {
        let noun = if matches!(run.deed, Deed::Withdrawal) { self.withdrawal } else { self.order };
        format!("{noun} #{}", run.number)
    }

    pub fn summary(&self, run: &Run) -> String {
        match &run.deed {
            Deed::Order { tea, recipient } => [self.teas[*tea], self.to, recipient].concat(),
            Deed::Withdrawal => self.to_bank.to_owned(),
        }
    }
}

pub fn with_seconds(text: &str, seconds: u64) -> String {
    text.replace("{seconds}", &seconds.to_string())
}

static ENGLISH: Words = Words {
    language: "en",
    shop: "Checkout",
    welcome: (
        "Go on, click twice",
        "Every button here is slow to answer. Double-click it, reload the receipt, or go back and \
         send the form again. Leave the name empty to see a form fail and be corrected.",
    ),
    no_layer: "No layer",
    unprotected: ("Unprotected checkout", "Every submit is an order."),
    protected: ("Protected checkout", "The same handler, with a form token."),
    wallet: ("Wallet", "A token too. Even new forms go one at a time, {seconds} seconds apart."),
    tea: "Tea",
    teas: TEAS,
    recipient: "Deliver to",
    usual_recipient: "Front desk",
    bad_tea: "Choose one of our teas.",
    bad_recipient: "Give a name of 1 to 60 characters.",
    place_order: "Place order",
    withdraw: "Withdraw",
    ran: "What really ran",
    nothing_ran: "Nothing yet.",
    form_is_spent: "This form was sent, and will not run again.",
    new_form: "Get a new form",
    done: "Done",
    see_runs: "See what really ran",
    back: "Back to the shop",
    order: "Order",
    withdrawal: "Withdrawal",
    to: " to ",
    to_bank: "¥100 to your bank",
    withdrawing: ("Your withdrawal is under way", "There is no need to click again."),
    wallet_busy: (
        "This withdrawal was refused",
        "Another withdrawal of yours is still under way. No money was taken for this one.",
    ),
    cooling_down: (
        "This withdrawal was refused",
        "You withdrew a moment ago. No money was taken for this one. Try again in {seconds} s.",
    ),
    ordering: ("Your order is under way", "There is no need to click again."),
    went_through: (
        "Your first order went through",
        "Your changes came after it, so they were not applied. There is no second order.",
    ),
    already_sent: ("This form was already sent", "Check in the shop before you send another."),
    expired: (
        "This form has expired",
        "Here is a new one. If you may have sent the old form before, check the list below first, \
         so that you do not pay twice.",
    ),
    no_session: ("Your session has ended", "Allow cookies, and open the shop again."),
    in_doubt: ("This may have gone through", "Check in the shop before you try again."),
    failed: ("That did not finish", "Reload this page to try again."),
    not_found: ("There is nothing at this address", "The shop lists your orders and withdrawals."),
};

static CHINESE: Words = Words {
    language: "zh-Hans",
    shop: "结账",
    welcome: (
        "来，点两下试试",
        "这里的每个按钮都响应得很慢。试试双击、刷新回执，或者后退再提交一次。\
         收货人留空，可以看到表单出错后如何更正。",
    ),
    no_layer: "无中间件",
    unprotected: ("无保护的结账", "每提交一次，就多一笔订单。"),
    protected: ("受保护的结账", "同一个处理函数，加上表单令牌。"),
    wallet: ("钱包", "同样带令牌。新表单也须逐笔处理，间隔 {seconds} 秒。"),
    tea: "茶叶",
    teas: ["龙井", "铁观音", "白毫银针"],
    recipient: "收货人",
    usual_recipient: "前台",
    bad_tea: "请选择本店的一款茶。",
    bad_recipient: "请填写 1 至 60 个字符的名称。",
    place_order: "下单",
    withdraw: "提现",
    ran: "实际执行记录",
    nothing_ran: "暂无记录。",
    form_is_spent: "此表单已提交，不会再次执行。",
    new_form: "获取新表单",
    done: "已完成",
    see_runs: "查看实际执行记录",
    back: "返回商店",
    order: "订单",
    withdrawal: "提现",
    to: "，送至",
    to_bank: "¥100 转入您的银行账户",
    withdrawing: ("提现中，请勿重复点击", "这笔提现正在处理。"),
    wallet_busy: ("提现中，请勿重复点击", "上一笔提现正在处理。本次提现已被拒绝，没有扣款。"),
    cooling_down: ("提现过于频繁", "本次提现已被拒绝，没有扣款。请在 {seconds} 秒后重试。"),
    ordering: ("订单处理中，请勿重复提交", "请稍后查看结果。"),
    went_through: ("您的第一笔订单已生效", "之后的修改未被采用，也没有产生第二笔订单。"),
    already_sent: ("该表单已提交过", "请先返回商店核对，再决定是否重新提交。"),
    expired: ("表单已失效", "这是一份新表单。如果之前可能提交过，请先核对下方记录，以免重复提交。"),
    no_session: ("会话已失效", "请允许 Cookie，然后重新打开商店。"),
    in_doubt: ("操作可能已生效", "请先返回商店核对，再决定是否重试。"),
    failed: ("提交未完成", "请刷新本页重试。"),
    not_found: ("此地址没有内容", "您的订单和提现记录都列在商店里。"),
};
